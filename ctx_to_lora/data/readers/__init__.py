"""Reading files and Hub datasets as documents."""
