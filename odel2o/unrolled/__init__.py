"""Classical iterations and their learned forms, as fields for the solver."""
