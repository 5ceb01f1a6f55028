"""What OpenMM's readers drop or replace without a word. Each finding names its cause and fix."""
