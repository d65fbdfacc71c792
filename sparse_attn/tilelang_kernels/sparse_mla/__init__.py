"""MLA over selected or all latents, forward and backward, and the merge of split results."""
