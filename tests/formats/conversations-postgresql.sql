CREATE TABLE conversations (
    id character varying(32) NOT NULL,
    owner text NOT NULL,
    title json NOT NULL,
    created_at timestamp with time zone NOT NULL,
    updated_at timestamp with time zone NOT NULL,
    revision integer NOT NULL,
    manifest text NOT NULL,
    lease character varying(32),
    lease_ends double precision NOT NULL
);
CREATE TABLE events (
    turn_id character varying(64) NOT NULL,
    number integer NOT NULL,
    body text NOT NULL
);
CREATE TABLE fleet_rlm_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE turns (
    id character varying(64) NOT NULL,
    conversation_id character varying(32) NOT NULL,
    number integer NOT NULL,
    message json NOT NULL,
    status character varying(16) NOT NULL,
    lease character varying(32) NOT NULL,
    created_at timestamp with time zone NOT NULL
);
INSERT INTO conversations VALUES ('765b3d3a1955b05c5cf09f25b89a7bba', '["acme", "ann"]', '"I am Ann."', '2026-12-30 06:41:18.338303+00', '2026-12-30 06:41:22.020162+00', 1, '{"version": 1, "revision": 1, "state": {"version": 1, "history": {"turns": [{"message": "I am Ann.", "reply": "Hello, Ann."}], "forgotten_turns": 0}, "core_memory": {"persona": "I find things out by running code, and I say what I did not check.", "human": "", "scratchpad": ""}, "mode": "auto", "documents": {}, "repo_url": null, "repo_ref": null, "context_paths": ["/home/ann/data/users/f7bc3a8d55847a712952fcb3fc3b53a3/conversations/765b3d3a1955b05c5cf09f25b89a7bba/uploads/notes.txt"]}, "artifacts": [{"name": "a.txt", "size_bytes": 4, "turn_id": "20261230-064118-0156e6c6"}], "had_sandbox": true}', NULL, 1798612898.5202558);
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 1, '{"kind":"status","text":"Starting a sandbox","payload":{"code":"sandbox_starting"},"timestamp":"2026-12-30T06:41:18.925626Z","id":"20261230-064118-0156e6c6.1","parent_id":null}');
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 2, '{"kind":"reasoning_step","text":"I will use run_python.","payload":{"step":1},"timestamp":"2026-12-30T06:41:21.195725Z","id":"20261230-064118-0156e6c6.2","parent_id":null}');
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 3, '{"kind":"tool_call","text":"run_python","payload":{"args":{"code":"open(ARTIFACTS_PATH + ''/a.txt'', ''w'').write(''made'')"}},"timestamp":"2026-12-30T06:41:21.212452Z","id":"20261230-064118-0156e6c6.3","parent_id":"20261230-064118-0156e6c6.2"}');
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 4, '{"kind":"cell_output","text":"4\n","payload":{},"timestamp":"2026-12-30T06:41:21.770104Z","id":"20261230-064118-0156e6c6.4","parent_id":"20261230-064118-0156e6c6.3"}');
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 5, '{"kind":"status","text":"Saved a.txt","payload":{"code":"artifact","name":"a.txt","size_bytes":4},"timestamp":"2026-12-30T06:41:21.776829Z","id":"20261230-064118-0156e6c6.5","parent_id":"20261230-064118-0156e6c6.3"}');
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 6, '{"kind":"tool_result","text":"run_python","payload":{"code":"ended","seconds":0.578,"usage":{"calls":0,"input_tokens":0,"output_tokens":0,"cost":0.0,"total_tokens":0},"result":{"exit_code":0,"output":"4","artifacts":["a.txt"]}},"timestamp":"2026-12-30T06:41:21.790144Z","id":"20261230-064118-0156e6c6.6","parent_id":"20261230-064118-0156e6c6.3"}');
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 7, '{"kind":"status","text":"","payload":{"code":"ended","seconds":0.785,"usage":{"calls":1,"input_tokens":1355,"output_tokens":17,"cost":null,"total_tokens":1372}},"timestamp":"2026-12-30T06:41:21.790684Z","id":"20261230-064118-0156e6c6.7","parent_id":"20261230-064118-0156e6c6.2"}');
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 8, '{"kind":"assistant_token","text":"Hello, ","payload":{},"timestamp":"2026-12-30T06:41:21.960699Z","id":"20261230-064118-0156e6c6.8","parent_id":null}');
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 9, '{"kind":"assistant_token","text":"Ann.","payload":{},"timestamp":"2026-12-30T06:41:21.977736Z","id":"20261230-064118-0156e6c6.9","parent_id":null}');
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 10, '{"kind":"reasoning_step","text":"I will use submit.","payload":{"step":2},"timestamp":"2026-12-30T06:41:21.984147Z","id":"20261230-064118-0156e6c6.10","parent_id":null}');
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 11, '{"kind":"status","text":"","payload":{"code":"ended","seconds":0.18,"usage":{"calls":1,"input_tokens":1460,"output_tokens":15,"cost":null,"total_tokens":1475}},"timestamp":"2026-12-30T06:41:21.984783Z","id":"20261230-064118-0156e6c6.11","parent_id":"20261230-064118-0156e6c6.10"}');
INSERT INTO events VALUES ('20261230-064118-0156e6c6', 12, '{"kind":"final","text":"Hello, Ann.","payload":{"citations":[],"usage":{"calls":2,"input_tokens":2815,"output_tokens":32,"cost":null,"total_tokens":2847},"stopped_by":null,"delegations":0,"fallbacks":0,"gate_detections":0,"gate_challenges":0,"artifacts":["a.txt"],"replayed_skills":[],"run_id":"20261230-064118-0156e6c6","seconds":3.096},"timestamp":"2026-12-30T06:41:21.992675Z","id":"20261230-064118-0156e6c6.12","parent_id":null}');
INSERT INTO fleet_rlm_version VALUES ('1');
INSERT INTO turns VALUES ('20261230-064118-0156e6c6', '765b3d3a1955b05c5cf09f25b89a7bba', 1, '"I am Ann."', 'done', '42c25ef83482cb8de6bc5792d8bece6b', '2026-12-30 06:41:19.175334+00');
ALTER TABLE ONLY conversations
    ADD CONSTRAINT conversations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY events
    ADD CONSTRAINT events_pkey PRIMARY KEY (turn_id, number);
ALTER TABLE ONLY fleet_rlm_version
    ADD CONSTRAINT fleet_rlm_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY turns
    ADD CONSTRAINT turns_pkey PRIMARY KEY (id);
CREATE INDEX conversations_by_owner ON conversations USING btree (owner, updated_at);
CREATE UNIQUE INDEX turns_in_order ON turns USING btree (conversation_id, number);
ALTER TABLE ONLY events
    ADD CONSTRAINT events_turn_id_fkey FOREIGN KEY (turn_id) REFERENCES turns(id) ON DELETE CASCADE;
ALTER TABLE ONLY turns
    ADD CONSTRAINT turns_conversation_id_fkey FOREIGN KEY (conversation_id) REFERENCES conversations(id) ON DELETE CASCADE;
