"""Many runs: sweeping over settings, and comparing what came of them."""
