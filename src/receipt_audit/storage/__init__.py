"""Files and objects: reading trust material, and keeping the runs in an output folder."""
