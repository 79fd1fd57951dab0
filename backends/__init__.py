"""The backends that come with compmodel. The core finds them through entry points, and never imports them."""
