"""Models for which SGLang has back ends of their own."""
