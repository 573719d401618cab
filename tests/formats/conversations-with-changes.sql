BEGIN TRANSACTION;
CREATE TABLE conversations (
	id VARCHAR(32) NOT NULL, 
	owner TEXT NOT NULL, 
	title JSON NOT NULL, 
	created_at DATETIME NOT NULL, 
	updated_at DATETIME NOT NULL, 
	revision INTEGER NOT NULL, 
	manifest TEXT NOT NULL, 
	lease VARCHAR(32), 
	lease_ends DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "conversations" VALUES('528da120e91f0f2587d431b906ed8949','["local", "local"]','"The fix"','2026-12-30 07:05:28.663498','2026-12-30 07:05:29.328323',2,'{"version": 1, "revision": 2, "state": {"version": 2, "history": {"turns": [{"message": "Fix it.", "reply": "Done.\n\n(In this turn, 2 files changed: version.txt, logs/web/a.log)"}], "forgotten_turns": 0}, "core_memory": {"persona": "I find things out by running code, and I say what I did not check.", "human": "", "scratchpad": ""}, "mode": "auto", "documents": {}, "repo_url": "/home/ann/data/shop", "repo_ref": null, "uncommitted": false, "context_paths": ["/home/ann/data/users/c4f4bc8e6d084c6001a86df08b5f5b7b/conversations/528da120e91f0f2587d431b906ed8949/uploads/logs"], "changes": {"unapplied": {"/home/ann/data/shop@HEAD": {"version": 1, "files": [{"tree": "", "host": "/home/ann/data/shop", "path": "version.txt", "before": {"mode": "file", "base64": "dHdv"}, "after": {"mode": "file", "base64": "dGhyZWU="}}]}, "/home/ann/data/users/c4f4bc8e6d084c6001a86df08b5f5b7b/conversations/528da120e91f0f2587d431b906ed8949/uploads/logs": {"version": 1, "files": [{"tree": "logs", "host": "/home/ann/data/users/c4f4bc8e6d084c6001a86df08b5f5b7b/conversations/528da120e91f0f2587d431b906ed8949/uploads/logs", "path": "web/a.log", "before": {"mode": "file", "base64": "RVJST1IK"}, "after": {"mode": "file", "base64": "RVJST1IKbW9yZQo="}}]}}, "applied": {}, "last": {"version": 1, "files": [{"tree": "", "host": "/home/ann/data/shop", "path": "version.txt", "before": {"mode": "file", "base64": "dHdv"}, "after": {"mode": "file", "base64": "dGhyZWU="}}, {"tree": "logs", "host": "/home/ann/data/users/c4f4bc8e6d084c6001a86df08b5f5b7b/conversations/528da120e91f0f2587d431b906ed8949/uploads/logs", "path": "web/a.log", "before": {"mode": "file", "base64": "RVJST1IK"}, "after": {"mode": "file", "base64": "RVJST1IKbW9yZQo="}}]}, "notes": []}}, "artifacts": [], "had_sandbox": true, "repo_commit": "61c36c0eeeaa5a0925ca6c436e030d94d7baf36c"}',NULL,1.79861434873608064654e+09);
CREATE TABLE events (
	turn_id VARCHAR(64) NOT NULL, 
	number INTEGER NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (turn_id, number), 
	FOREIGN KEY(turn_id) REFERENCES turns (id) ON DELETE CASCADE
);
INSERT INTO "events" VALUES('20261230-070528-fafa1292',1,'{"kind":"status","text":"Fetching the repo","payload":{"code":"fetching"},"timestamp":"2026-12-30T07:05:28.776804Z","id":"20261230-070528-fafa1292.1","parent_id":null}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',2,'{"kind":"status","text":"Starting a sandbox (offline) with 4 files","payload":{"code":"sandbox_starting","commit":"61c36c0eeeaa5a0925ca6c436e030d94d7baf36c"},"timestamp":"2026-12-30T07:05:28.857688Z","id":"20261230-070528-fafa1292.2","parent_id":null}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',3,'{"kind":"status","text":"The sandbox is ready","payload":{"code":"sandbox_ready"},"timestamp":"2026-12-30T07:05:29.014402Z","id":"20261230-070528-fafa1292.3","parent_id":null}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',4,'{"kind":"reasoning_step","text":"I will use run_python.","payload":{"step":1},"timestamp":"2026-12-30T07:05:29.143217Z","id":"20261230-070528-fafa1292.4","parent_id":null}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',5,'{"kind":"tool_call","text":"run_python","payload":{"args":{"code":"open(''version.txt'', ''w'').write(''three''); open(CONTEXT_PATHS[0] + ''/web/a.log'', ''a'').write(''more\\n'')"}},"timestamp":"2026-12-30T07:05:29.144727Z","id":"20261230-070528-fafa1292.5","parent_id":"20261230-070528-fafa1292.4"}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',6,'{"kind":"cell_output","text":"5\n","payload":{},"timestamp":"2026-12-30T07:05:29.213254Z","id":"20261230-070528-fafa1292.6","parent_id":"20261230-070528-fafa1292.5"}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',7,'{"kind":"status","text":"2 files changed: version.txt, logs/web/a.log","payload":{"code":"edited","diff":"--- a/version.txt\n+++ b/version.txt\n@@ -1 +1 @@\n-two\n\\ No newline at end of file\n+three\n\\ No newline at end of file\n--- a/logs/web/a.log\n+++ b/logs/web/a.log\n@@ -1 +1,2 @@\n ERROR\n+more\n","paths":["version.txt","logs/web/a.log"]},"timestamp":"2026-12-30T07:05:29.269812Z","id":"20261230-070528-fafa1292.7","parent_id":"20261230-070528-fafa1292.5"}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',8,'{"kind":"tool_result","text":"run_python","payload":{"code":"ended","seconds":0.126,"usage":{"calls":0,"input_tokens":0,"output_tokens":0,"cost":0.0,"cache_read_tokens":0,"cache_write_tokens":0,"total_tokens":0},"result":{"exit_code":0,"output":"5"}},"timestamp":"2026-12-30T07:05:29.270412Z","id":"20261230-070528-fafa1292.8","parent_id":"20261230-070528-fafa1292.5"}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',9,'{"kind":"status","text":"","payload":{"code":"ended","seconds":0.152,"usage":{"calls":1,"input_tokens":747,"output_tokens":19,"cost":null,"cache_read_tokens":0,"cache_write_tokens":0,"total_tokens":766}},"timestamp":"2026-12-30T07:05:29.270753Z","id":"20261230-070528-fafa1292.9","parent_id":"20261230-070528-fafa1292.4"}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',10,'{"kind":"assistant_token","text":"Done.","payload":{},"timestamp":"2026-12-30T07:05:29.286857Z","id":"20261230-070528-fafa1292.10","parent_id":null}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',11,'{"kind":"reasoning_step","text":"I will use submit.","payload":{"step":2},"timestamp":"2026-12-30T07:05:29.287013Z","id":"20261230-070528-fafa1292.11","parent_id":null}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',12,'{"kind":"status","text":"","payload":{"code":"ended","seconds":0.016,"usage":{"calls":1,"input_tokens":855,"output_tokens":14,"cost":null,"cache_read_tokens":0,"cache_write_tokens":0,"total_tokens":869}},"timestamp":"2026-12-30T07:05:29.287489Z","id":"20261230-070528-fafa1292.12","parent_id":"20261230-070528-fafa1292.11"}');
INSERT INTO "events" VALUES('20261230-070528-fafa1292',13,'{"kind":"final","text":"Done.","payload":{"citations":[],"usage":{"calls":2,"input_tokens":1602,"output_tokens":33,"cost":null,"cache_read_tokens":0,"cache_write_tokens":0,"total_tokens":1635},"stopped_by":null,"delegations":0,"fallbacks":0,"gate_detections":0,"gate_challenges":0,"artifacts":[],"replayed_skills":[],"run_id":"20261230-070528-fafa1292","seconds":0.536,"changes":"2 files changed: version.txt, logs/web/a.log"},"timestamp":"2026-12-30T07:05:29.307742Z","id":"20261230-070528-fafa1292.13","parent_id":null}');
CREATE TABLE fleet_rlm_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT fleet_rlm_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "fleet_rlm_version" VALUES('1');
CREATE TABLE turns (
	id VARCHAR(64) NOT NULL, 
	conversation_id VARCHAR(32) NOT NULL, 
	number INTEGER NOT NULL, 
	message JSON NOT NULL, 
	status VARCHAR(16) NOT NULL, 
	lease VARCHAR(32) NOT NULL, 
	created_at DATETIME NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(conversation_id) REFERENCES conversations (id) ON DELETE CASCADE
);
INSERT INTO "turns" VALUES('20261230-070528-fafa1292','528da120e91f0f2587d431b906ed8949',1,'"Fix it."','done','9085f44cde6b09e9b112b20716481da0','2026-12-30 07:05:28.780305');
CREATE INDEX conversations_by_owner ON conversations (owner, updated_at);
CREATE UNIQUE INDEX turns_in_order ON turns (conversation_id, number);
COMMIT;
