"""The CPU back end. `backend` lists its operations, and `variants` all that they can compile."""
