"""An HTTP server with OpenAI's API and some of llama-server's. It needs the `server` extra."""
