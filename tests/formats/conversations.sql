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
INSERT INTO "conversations" VALUES('cd67d3db5433a469bb39cd79519c4f2c','["acme", "ann"]','"I am Ann."','2026-12-25 21:49:54.981904','2026-12-25 21:49:55.603779',1,'{"version": 1, "revision": 1, "state": {"version": 1, "history": {"turns": [{"message": "I am Ann.", "reply": "Hello, Ann."}], "forgotten_turns": 0}, "core_memory": {"persona": "I find things out by running code, and I say what I did not check.", "human": "", "scratchpad": ""}, "mode": "auto", "documents": {}, "repo_url": null, "repo_ref": null, "context_paths": ["/home/ann/data/users/f7bc3a8d55847a712952fcb3fc3b53a3/conversations/cd67d3db5433a469bb39cd79519c4f2c/uploads/notes.txt"]}, "artifacts": [{"name": "a.txt", "size_bytes": 4, "turn_id": "20261225-214955-af693de1"}], "had_sandbox": true}',NULL,1.79823541505401659013e+09);
CREATE TABLE events (
	turn_id VARCHAR(64) NOT NULL,
	number INTEGER NOT NULL,
	body TEXT NOT NULL,
	PRIMARY KEY (turn_id, number),
	FOREIGN KEY(turn_id) REFERENCES turns (id) ON DELETE CASCADE
);
INSERT INTO "events" VALUES('20261225-214955-af693de1',1,'{"kind":"status","text":"Starting a sandbox","payload":{"code":"sandbox_starting"},"timestamp":"2026-12-25T21:49:55.150454Z","id":"20261225-214955-af693de1.1","parent_id":null}');
INSERT INTO "events" VALUES('20261225-214955-af693de1',2,'{"kind":"reasoning_step","text":"I will use run_python.","payload":{"step":1},"timestamp":"2026-12-25T21:49:55.465635Z","id":"20261225-214955-af693de1.2","parent_id":null}');
INSERT INTO "events" VALUES('20261225-214955-af693de1',3,'{"kind":"tool_call","text":"run_python","payload":{"args":{"code":"open(ARTIFACTS_PATH + ''/a.txt'', ''w'').write(''made'')"}},"timestamp":"2026-12-25T21:49:55.466075Z","id":"20261225-214955-af693de1.3","parent_id":"20261225-214955-af693de1.2"}');
INSERT INTO "events" VALUES('20261225-214955-af693de1',4,'{"kind":"cell_output","text":"4\n","payload":{},"timestamp":"2026-12-25T21:49:55.492421Z","id":"20261225-214955-af693de1.4","parent_id":"20261225-214955-af693de1.3"}');
INSERT INTO "events" VALUES('20261225-214955-af693de1',5,'{"kind":"status","text":"Saved a.txt","payload":{"code":"artifact","name":"a.txt","size_bytes":4},"timestamp":"2026-12-25T21:49:55.496300Z","id":"20261225-214955-af693de1.5","parent_id":"20261225-214955-af693de1.3"}');
INSERT INTO "events" VALUES('20261225-214955-af693de1',6,'{"kind":"tool_result","text":"run_python","payload":{"code":"ended","seconds":0.032,"usage":{"calls":0,"input_tokens":0,"output_tokens":0,"cost":0.0,"total_tokens":0},"result":{"exit_code":0,"output":"4","artifacts":["a.txt"]}},"timestamp":"2026-12-25T21:49:55.498694Z","id":"20261225-214955-af693de1.6","parent_id":"20261225-214955-af693de1.3"}');
INSERT INTO "events" VALUES('20261225-214955-af693de1',7,'{"kind":"status","text":"","payload":{"code":"ended","seconds":0.119,"usage":{"calls":1,"input_tokens":1355,"output_tokens":17,"cost":null,"total_tokens":1372}},"timestamp":"2026-12-25T21:49:55.499119Z","id":"20261225-214955-af693de1.7","parent_id":"20261225-214955-af693de1.2"}');
INSERT INTO "events" VALUES('20261225-214955-af693de1',8,'{"kind":"assistant_token","text":"Hello, ","payload":{},"timestamp":"2026-12-25T21:49:55.551539Z","id":"20261225-214955-af693de1.8","parent_id":null}');
INSERT INTO "events" VALUES('20261225-214955-af693de1',9,'{"kind":"assistant_token","text":"Ann.","payload":{},"timestamp":"2026-12-25T21:49:55.560309Z","id":"20261225-214955-af693de1.9","parent_id":null}');
INSERT INTO "events" VALUES('20261225-214955-af693de1',10,'{"kind":"reasoning_step","text":"I will use submit.","payload":{"step":2},"timestamp":"2026-12-25T21:49:55.560437Z","id":"20261225-214955-af693de1.10","parent_id":null}');
INSERT INTO "events" VALUES('20261225-214955-af693de1',11,'{"kind":"status","text":"","payload":{"code":"ended","seconds":0.061,"usage":{"calls":1,"input_tokens":1460,"output_tokens":15,"cost":null,"total_tokens":1475}},"timestamp":"2026-12-25T21:49:55.561237Z","id":"20261225-214955-af693de1.11","parent_id":"20261225-214955-af693de1.10"}');
INSERT INTO "events" VALUES('20261225-214955-af693de1',12,'{"kind":"final","text":"Hello, Ann.","payload":{"citations":[],"usage":{"calls":2,"input_tokens":2815,"output_tokens":32,"cost":null,"total_tokens":2847},"stopped_by":null,"delegations":0,"fallbacks":0,"gate_detections":0,"gate_challenges":0,"artifacts":["a.txt"],"replayed_skills":[],"run_id":"20261225-214955-af693de1","seconds":0.424},"timestamp":"2026-12-25T21:49:55.562774Z","id":"20261225-214955-af693de1.12","parent_id":null}');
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
INSERT INTO "turns" VALUES('20261225-214955-af693de1','cd67d3db5433a469bb39cd79519c4f2c',1,'"I am Ann."','done','60897cbac86d08153088b9102d249e9b','2026-12-25 21:49:55.158458');
CREATE INDEX conversations_by_owner ON conversations (owner, updated_at);
CREATE UNIQUE INDEX turns_in_order ON turns (conversation_id, number);
COMMIT;
