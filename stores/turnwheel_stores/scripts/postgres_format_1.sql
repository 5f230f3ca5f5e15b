-- Only columns that never change are indexed, and pages keep room for in-place updates.
CREATE TABLE turnwheel_runs (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text COLLATE "C" NOT NULL UNIQUE,
    agent_id text NOT NULL,
    created_at_ms bigint NOT NULL,
    labels text NOT NULL,
    parent_id text,
    forked_from text,
    tags text[] NOT NULL,
    first_token text NOT NULL,
    token text NOT NULL,
    lease_until float8,
    length bigint NOT NULL DEFAULT 0,
    signals_sent bigint NOT NULL DEFAULT 0,
    signals_acked bigint NOT NULL DEFAULT 0,
    phase integer,
    status text,
    seq bigint,
    updated_at_ms bigint,
    step_count bigint,
    total_tokens bigint,
    cost float8
) WITH (fillfactor = 70);

-- `length` is the run's length after the append.
CREATE TABLE turnwheel_appends (
    number bigint, length bigint, snapshots bytea NOT NULL, PRIMARY KEY (number, length)
);

-- An acknowledged signal loses its data but keeps its nonce, which identifies a resent one.
CREATE TABLE turnwheel_signals (
    number bigint, nonce text, signal bigint NOT NULL, data bytea, PRIMARY KEY (number, nonce)
);

CREATE TABLE turnwheel_tags (
    tag text COLLATE "C", phase integer, created_at_ms bigint, number bigint,
    PRIMARY KEY (tag, phase, created_at_ms, number)
);

CREATE TABLE turnwheel_tombstones (token text PRIMARY KEY);

CREATE TYPE turnwheel_reply AS (accepted boolean, length bigint, signals bigint[], data bytea[]);
