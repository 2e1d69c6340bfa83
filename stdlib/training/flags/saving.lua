-- The flags for checkpoints.
return {
  "Saving",
}
