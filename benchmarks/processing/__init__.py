"""Text and images: agreement with Hugging Face's libraries, and speed beside other servers."""
