"""Books and documents. Each reader returns the text in reading order, without its markup."""
