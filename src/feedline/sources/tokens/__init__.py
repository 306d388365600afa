"""Files of token ids, as documents or as windows of one length."""
