"""Evidence in, findings out. Nothing here touches a file or writes a sentence."""
