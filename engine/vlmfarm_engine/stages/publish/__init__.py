"""The publish stage: the report, the model card and the manifest, and the copy to the user's folder."""
