// The page's words for names that events and errors have for programs: settings, limits, stop reasons and tools.

export const SETTING_NAMES = {
  DSPY_LM_MODEL: "Model",
  DSPY_LLM_API_KEY: "API key",
  DSPY_LM_API_BASE: "Address",
  DSPY_LM_MAX_TOKENS: "Longest reply, in tokens",
  DSPY_LM_MODEL_TYPE: "OpenAI API",
  DSPY_LM_TIMEOUT: "Longest silence of a model, in seconds",
  DSPY_LM_CACHE: "Keep replies on disk and reuse them",
  DSPY_DELEGATE_LM_MODEL: "Model for sub-queries",
  DSPY_DELEGATE_LM_API_KEY: "Key for sub-queries",
  DSPY_DELEGATE_LM_API_BASE: "Address for sub-queries",
  DSPY_DELEGATE_LM_MAX_TOKENS: "Longest reply to a sub-query",
  DSPY_DELEGATE_LM_MODEL_TYPE: "OpenAI API for sub-queries",
  FLEET_RLM_PROVIDER: "Provider",
  DAYTONA_API_KEY: "Daytona API key",
  DAYTONA_TARGET: "Daytona region",
  DAYTONA_API_URL: "Self-hosted Daytona",
  DAYTONA_V2_API_URL: "Other Daytona address",
};

const STOP_REASONS = {
  max_iters: "It has taken all the steps that a turn may take.",
  post_write_convergence: "It stopped, as its edits were made and further steps changed nothing.",
  context_window: "The conversation no longer fits in the model's context.",
  unreadable_reply: "The model's replies could not be read.",
  refusal: "The model refused.",
  model_error: "The model failed.",
  errors: "Too many calls of the model failed.",
  max_calls: "It has reached its limit of model calls.",
  max_tokens: "It has reached its limit of tokens.",
  max_cost: "It has reached its limit of cost.",
  max_seconds: "It has reached its time limit.",
};
const LIMIT_UNITS = { calls: "model calls", tokens: "tokens", cost: "US dollars", seconds: "seconds" };

const TOOL_ACTIONS = {
  add_buffer: "Add to a buffer",
  ask_user: "Ask you",
  clear_buffer: "Clear a buffer",
  core_memory_append: "Add to its notes",
  core_memory_replace: "Rewrite its notes",
  edit_file: "Edit a file",
  get_buffer: "Read a buffer",
  kill_process: "End a process",
  list_memory: "List its memory",
  llm_query: "Ask a model",
  llm_query_batched: "Ask a model, in a batch",
  load_document: "Load a document",
  map_chunks: "Ask about each chunk",
  read_file: "Read a file",
  read_memory: "Read its memory",
  read_process_logs: "Read a process's output",
  rlm_query: "Ask a child RLM",
  rlm_query_batched: "Ask child RLMs",
  run_command: "Run a command",
  run_python: "Run Python",
  start_background_process: "Start a background process",
  sub_rlm: "Ask a child RLM",
  sub_rlm_batched: "Ask child RLMs",
  write_file: "Write a file",
  write_memory: "Write to its memory",
};

const wordsFor = (table, name) => (Object.hasOwn(table, name) ? table[name] : null);

export const spaced = (name) => name.replaceAll("_", " ");

export const toolAction = (name) => wordsFor(TOOL_ACTIONS, name) ?? spaced(name).replace(/^./, (a) => a.toUpperCase());

const stopReason = (name) => wordsFor(STOP_REASONS, name) ?? `It stopped early (${spaced(name)}).`;

/** What a tool returned: one result, or a list of them. */
export function withStopsInWords(result) {
  if (Array.isArray(result)) return result.map(withStopsInWords);
  if (result?.stopped_by === undefined) return result;
  const { stopped_by, ...rest } = result;
  return stopped_by ? { ...rest, stopped: stopReason(String(stopped_by)) } : rest;
}

const REWORDINGS = [
  [/Stopped by (\w+)\./g, (_, name) => stopReason(name)],
  [
    /^[\w ]+ limit exceeded: there is no room for more within max_(\w+)=(\d+(?:\.\d+)?)/g,
    (_, unit, limit) => `It has reached its limit of ${Number(limit).toLocaleString("en")} ${LIMIT_UNITS[unit]}`,
  ],
  [/max_cost cannot be kept\. Use max_tokens instead/g, "a limit on cost cannot be kept"],
  [/at its max_tokens/g, "at the limit on its length"],
  [/ \((?:Limits\.\w+|max_\w+)\)| or SandboxSpec\([^)]*\)/g, ""],
  [/add --uncommitted \(uncommitted=True\)/g, "commit them and press Refresh"],
  [/Files in ARTIFACTS_PATH/g, "The files that it made"],
  [/\b(DSPY_\w+_TYPE|FLEET_RLM_PROVIDER)=(\w+)/g, "$1 to $2"],
  [/\b[A-Z][A-Z0-9_]+\b/g, (name) => (name in SETTING_NAMES ? `“${SETTING_NAMES[name]}”` : name)],
];

/** For what the server itself says. Never for code, output or a reply, which have to read as they are. */
export const inPlainWords = (text) => REWORDINGS.reduce((said, [from, to]) => said.replace(from, to), text);

/** When the model gave no reply, the server writes one. Its start is reworded, and not the output that follows. */
export const standInInWords = (reply) =>
  reply.replace(
    /^(I had to stop before I had a reply\. )(.*)(?:(\n\nThe last tool, )(\w+))?/,
    (_, start, why, then, tool) => start + inPlainWords(why) + (tool ? `${then}“${toolAction(tool)}”` : ""),
  );
