"""Numbers and categories: `fit`, its encoders, and the conversions that trees share with them."""
