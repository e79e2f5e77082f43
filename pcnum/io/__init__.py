"""Files and frames in, and result tables out."""
