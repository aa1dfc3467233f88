"""From a run's model to the boards: it is exported, made into a release, deployed and rolled out."""
