"""Size thresholds, limits and intervals, in one place.

Read them as `limits.NAME`, so that tests can shrink them to reach the chunked paths with small values.
All ranks of a job must hold the same sizes.
"""

KIB = 1 << 10
MIB = 1 << 20

# A value's tensors travel inside its message up to this size, and in a bulk step beyond it.
INLINE_BYTES = 32 * KIB
# Each rank has two slots of this size in shared memory, for each group.
SLOT_BYTES = 512 * KIB
# And two of this size for a busy host, where each meeting of the ranks can cost a time slice.
WIDE_SLOT_BYTES = 8 * MIB
# The first round of every call over a backend, whatever the number of ranks.
FRAME_BYTES = 8 * KIB
# What one step of a broadcast or all_gather moves over a backend. Other steps are a few times as long.
CHUNK_BYTES = 8 * MIB
# The longest step that a few hosts send each other directly. The engine takes longer ones.
DIRECT_BYTES = 8 * MIB
# Strided views and device tensors are copied through blocks of this size.
STAGE_BYTES = 8 * MIB
# In a broadcast, a string of more characters than this leaves its container and travels in parts.
LONG_TEXT = 8 * MIB

# A description of a larger tensor is taken for damage, and refused before anything is allocated.
MAX_BUFFER_BYTES = 1 << 40
MAX_DIMENSIONS = 64
# Levels of containers within containers.
MAX_NESTING = 1000

DEFAULT_TIMEOUT = 1800.0
SILENCE_TIMEOUT = 30.0
# How long a rank that finalizes waits for its last bytes to leave.
CLOSING_SECONDS = 5.0
WARNING_SECONDS = 60.0
# How often a waiting rank looks at its peers.
CHECK_SECONDS = 0.1
