"""The wiring of each natively sparse family whose attention differs from DeepSeek-V3.2's."""
