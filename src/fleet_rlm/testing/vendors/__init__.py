"""The wire shapes of hosted models' APIs, for `ScriptedServer`."""

from fleet_rlm.testing.vendors import anthropic, gemini, openai

APIS = {"chat": openai.CHAT, "responses": openai.RESPONSES, "anthropic": anthropic.MESSAGES, "gemini": gemini.GENERATE}
