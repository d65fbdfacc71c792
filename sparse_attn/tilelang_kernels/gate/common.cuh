// Reading codes. A word of 4-bit codes holds eight channels: see reference/keys.py.

// The FP8 bytes of a word's first four channels, or of its last four.
__device__ __forceinline__ unsigned four_channels(unsigned word, int last) {
  return __funnelshift_r(word, word, 4 * last) & 0x87878787;
}

// The eight bits of a key's scale, gathered from its first word.
__device__ __forceinline__ unsigned scale_bits(unsigned word) {
  return (word & 0x11111111) * 0x01020408 >> 24;
}

// The even or odd two of four FP8 bytes as float16, over 256. No GPU needs a conversion for it.
__device__ __forceinline__ unsigned fp8_as_halves(unsigned bytes, int odd) {
  bytes <<= odd ? 0 : 8;
  return bytes & 0x80008000 | bytes >> 1 & 0x3F803F80;
}

// The same for four_channels, over 128.
__device__ __forceinline__ unsigned channels_as_halves(unsigned word, int last, int odd) {
  return __funnelshift_r(word, word, 4 * last) << (odd ? 0 : 8) & 0x87008700;
}
