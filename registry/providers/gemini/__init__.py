"""Google's protocol, on Gemini and Vertex."""
