"""What is known of the platform while a core is traced.

A plain call knows where it will run. Under a user's `jit`, that is settled only when the program is compiled, so code
that differs between platforms is traced for both.
"""

import jax

CPU, ACCELERATOR = "cpu", "accelerator"

# It holds one of the two, or None. It is part of jit's cache key, as a plain global would not be.
PLATFORM = jax.make_user_context(None)
