"""Running statistics, voxel maps and image scores. Pure functions of arrays; imports nothing else of ours."""
