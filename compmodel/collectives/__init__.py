"""Groups, the agreement that opens every call, and the operations on values."""
