-- Each write is one function call: one round trip, one transaction and no session state.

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

CREATE FUNCTION turnwheel_now() RETURNS float8 LANGUAGE sql AS $$
    SELECT date_part('epoch', clock_timestamp())
$$;

-- Every write starts here. With no such run, all fields are null.
CREATE FUNCTION turnwheel_lock(run_id text) RETURNS turnwheel_runs LANGUAGE plpgsql AS $$
DECLARE
    run turnwheel_runs;
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    SELECT * INTO run FROM turnwheel_runs WHERE id = run_id FOR UPDATE;
    RETURN run;
END $$;

CREATE FUNCTION turnwheel_refuse(run turnwheel_runs) RETURNS turnwheel_reply LANGUAGE sql AS $$
    SELECT false, coalesce(run.length, 0), '{}'::bigint[], '{}'::bytea[]
$$;

-- Signals are reported only to a writer who holds the lease.
CREATE FUNCTION turnwheel_accept(run turnwheel_runs) RETURNS turnwheel_reply LANGUAGE plpgsql AS $$
DECLARE
    reply turnwheel_reply := ROW(true, run.length, '{}', '{}');
BEGIN
    IF run.signals_sent > run.signals_acked AND run.lease_until IS NOT NULL THEN
        SELECT array_agg(signal ORDER BY signal), array_agg(data ORDER BY signal)
        INTO reply.signals, reply.data
        FROM turnwheel_signals WHERE number = run.number AND signal > run.signals_acked;
    END IF;
    RETURN reply;
END $$;

-- Returns the run, locked, whoever created it.
CREATE FUNCTION turnwheel_create(c jsonb) RETURNS turnwheel_runs LANGUAGE plpgsql AS $$
DECLARE
    s jsonb := c->'summary';
BEGIN
    INSERT INTO turnwheel_runs
        (id, agent_id, created_at_ms, labels, parent_id, forked_from, tags, first_token, token)
    VALUES (
        c->>'run_id', s->>'agent_id', (s->>'created_at_ms')::bigint, s->>'labels', s->>'parent_id',
        s->>'forked_from', ARRAY(SELECT jsonb_array_elements_text(c->'tags')), c->>'token',
        c->>'token'
    ) ON CONFLICT (id) DO NOTHING;
    -- Checked after the insert, which waits for a delete that is under way.
    IF FOUND AND EXISTS (SELECT FROM turnwheel_tombstones WHERE token = c->>'token') THEN
        DELETE FROM turnwheel_runs WHERE id = c->>'run_id';
    END IF;
    RETURN turnwheel_lock(c->>'run_id');
END $$;

CREATE FUNCTION turnwheel_append(c jsonb, packed bytea) RETURNS turnwheel_reply
LANGUAGE plpgsql AS $$
DECLARE
    run turnwheel_runs := turnwheel_lock(c->>'run_id');
    s jsonb := c->'summary';
    first bigint := c->>'seq';
    stop bigint := c->>'stop';
    take float8 := c->>'take';
    ack bigint := c->>'ack';
    releases boolean := c->>'release';
    new_phase integer := c->>'phase';
    ours boolean;
BEGIN
    IF run.number IS NULL AND first = 0 THEN
        run := turnwheel_create(c);
    END IF;
    IF run.number IS NULL THEN
        RETURN turnwheel_refuse(run);
    END IF;

    ours := run.token = c->>'token';
    IF run.length <> first OR NOT (
        ours AND run.lease_until IS NOT NULL
        OR take IS NOT NULL AND coalesce(run.lease_until, 0) <= turnwheel_now()
    ) THEN
        IF ours AND run.length = stop AND (first = stop AND releases OR EXISTS (
            SELECT FROM turnwheel_appends
            WHERE number = run.number AND length = stop AND snapshots = packed
        )) THEN
            RETURN turnwheel_accept(run);  -- a repeat
        END IF;
        RETURN turnwheel_refuse(run);
    END IF;

    IF stop > first THEN
        INSERT INTO turnwheel_appends VALUES (run.number, stop, packed);
    END IF;
    IF ack > run.signals_acked THEN
        run.signals_acked := least(ack, run.signals_sent);
        UPDATE turnwheel_signals SET data = NULL
        WHERE number = run.number AND signal <= ack AND data IS NOT NULL;
    END IF;
    IF releases AND run.signals_acked = run.signals_sent THEN
        run.lease_until := NULL;
    ELSIF take IS NOT NULL THEN
        run.lease_until := turnwheel_now() + take;
    END IF;
    IF run.phase IS DISTINCT FROM new_phase THEN
        PERFORM turnwheel_untag(run);
        INSERT INTO turnwheel_tags SELECT unnest(run.tags), new_phase, run.created_at_ms, run.number;
    END IF;
    UPDATE turnwheel_runs SET
        length = stop, token = c->>'token', lease_until = run.lease_until,
        signals_acked = run.signals_acked, phase = new_phase, status = s->>'status',
        seq = (s->>'seq')::bigint, updated_at_ms = (s->>'updated_at_ms')::bigint,
        step_count = (s->>'step_count')::bigint, total_tokens = (s->>'total_tokens')::bigint,
        cost = (s->>'cost')::float8
    WHERE number = run.number;
    RETURN turnwheel_accept(run);
END $$;

-- The usual append, by an owner in mid-run. False, with nothing written, if it needs more.
CREATE FUNCTION turnwheel_step(
    run_id text, holder text, first bigint, stop bigint, same_phase integer, new_status text,
    new_seq bigint, at_ms bigint, steps bigint, tokens bigint, dollars float8, packed bytea
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    run_number bigint;
BEGIN
    UPDATE turnwheel_runs SET
        length = stop, status = new_status, seq = new_seq, updated_at_ms = at_ms,
        step_count = steps, total_tokens = tokens, cost = dollars
    WHERE id = run_id AND token = holder AND lease_until IS NOT NULL AND length = first
        AND phase = same_phase AND signals_sent = signals_acked
    RETURNING number INTO run_number;
    IF FOUND THEN
        IF current_setting('synchronous_commit') = 'off' THEN
            SET LOCAL synchronous_commit = on;
        END IF;
        INSERT INTO turnwheel_appends VALUES (run_number, stop, packed);
    END IF;
    RETURN FOUND;
END $$;

CREATE FUNCTION turnwheel_untag(run turnwheel_runs) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    one text;
BEGIN
    FOREACH one IN ARRAY run.tags LOOP
        DELETE FROM turnwheel_tags WHERE tag = one COLLATE "C" AND phase = run.phase
        AND created_at_ms = run.created_at_ms AND number = run.number;
    END LOOP;
END $$;

-- Null seconds free the lease.
CREATE FUNCTION turnwheel_lease(run_id text, holder text, seconds float8) RETURNS turnwheel_reply
LANGUAGE plpgsql AS $$
DECLARE
    run turnwheel_runs := turnwheel_lock(run_id);
BEGIN
    IF run.lease_until IS NULL OR run.token <> holder THEN
        RETURN turnwheel_refuse(run);
    END IF;
    run.lease_until := turnwheel_now() + seconds;
    UPDATE turnwheel_runs SET lease_until = run.lease_until WHERE number = run.number;
    RETURN turnwheel_accept(run);
END $$;

-- Returns whether the run exists.
CREATE FUNCTION turnwheel_signal(run_id text, new_nonce text, new_data bytea) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    run turnwheel_runs := turnwheel_lock(run_id);
BEGIN
    IF run.number IS NULL THEN
        RETURN false;
    END IF;
    INSERT INTO turnwheel_signals VALUES (run.number, new_nonce, run.signals_sent + 1, new_data)
    ON CONFLICT DO NOTHING;
    IF FOUND THEN
        UPDATE turnwheel_runs SET signals_sent = signals_sent + 1 WHERE number = run.number;
    END IF;
    RETURN true;
END $$;

-- The number keeps a resent delete away from a new run with the same id.
CREATE FUNCTION turnwheel_delete(run_id text, run_number bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    run turnwheel_runs := turnwheel_lock(run_id);
BEGIN
    IF run.number = run_number THEN
        INSERT INTO turnwheel_tombstones VALUES (run.first_token) ON CONFLICT DO NOTHING;
        PERFORM turnwheel_untag(run);
        DELETE FROM turnwheel_appends WHERE number = run_number;
        DELETE FROM turnwheel_signals WHERE number = run_number;
        DELETE FROM turnwheel_runs WHERE number = run_number;
    END IF;
END $$;
