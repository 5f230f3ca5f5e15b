-- Each write is one function call: one round trip, one transaction and no session state.
-- This file runs after any migration. A function that keeps its arguments keeps its grants.

CREATE OR REPLACE FUNCTION turnwheel_now() RETURNS float8 LANGUAGE sql AS $$
    SELECT date_part('epoch', clock_timestamp())
$$;

-- Every write starts here. With no such run, all fields are null.
CREATE OR REPLACE FUNCTION turnwheel_lock(run_id text) RETURNS turnwheel_runs LANGUAGE plpgsql AS $$
DECLARE
    run turnwheel_runs;
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    SELECT * INTO run FROM turnwheel_runs WHERE id = run_id FOR UPDATE;
    RETURN run;
END $$;

CREATE OR REPLACE FUNCTION turnwheel_refuse(run turnwheel_runs) RETURNS turnwheel_reply LANGUAGE sql AS $$
    SELECT false, coalesce(run.length, 0), '{}'::bigint[], '{}'::bytea[]
$$;

-- Signals are reported only to a writer who holds the lease.
CREATE OR REPLACE FUNCTION turnwheel_accept(run turnwheel_runs) RETURNS turnwheel_reply LANGUAGE plpgsql AS $$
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
CREATE OR REPLACE FUNCTION turnwheel_create(c jsonb) RETURNS turnwheel_runs LANGUAGE plpgsql AS $$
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

-- Returns a run's rows in the index. Phase 8 holds sleepers by their wake time, as _index.py describes.
CREATE OR REPLACE FUNCTION turnwheel_places(run turnwheel_runs) RETURNS TABLE (phase integer, at_ms bigint)
LANGUAGE sql IMMUTABLE AS $$
    SELECT run.phase, run.created_at_ms WHERE run.phase IS NOT NULL
    UNION ALL
    SELECT 8, greatest(run.wake_at_ms, 0) WHERE run.wake_at_ms IS NOT NULL AND run.phase & 1 = 0
$$;

CREATE OR REPLACE FUNCTION turnwheel_untag(run turnwheel_runs) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    place record;
    one text;
BEGIN
    FOR place IN SELECT * FROM turnwheel_places(run) LOOP
        FOREACH one IN ARRAY run.tags LOOP
            DELETE FROM turnwheel_tags WHERE tag = one COLLATE "C" AND phase = place.phase
            AND created_at_ms = place.at_ms AND number = run.number;
        END LOOP;
    END LOOP;
END $$;

-- The reply is null for the usual append, which is accepted with no signal waiting.
CREATE OR REPLACE FUNCTION turnwheel_append(c jsonb, packed bytea, new_checkpoint bytea)
RETURNS turnwheel_reply LANGUAGE plpgsql AS $$
DECLARE
    run turnwheel_runs;
    run_number bigint;
    s jsonb := c->'summary';
    first bigint := c->>'seq';
    stop bigint := c->>'stop';
    take float8 := c->>'take';
    ack bigint := c->>'ack';
    releases boolean := c->>'release';
    new_phase integer := c->>'phase';
    new_wake bigint := s->>'wake_at_ms';
    ours boolean;
BEGIN
    -- An owner in mid-run changes only the run's progress, so one update can check everything.
    IF (c->>'is_step')::boolean THEN
        UPDATE turnwheel_runs SET
            length = stop, status = s->>'status', seq = (s->>'seq')::bigint,
            updated_at_ms = (s->>'updated_at_ms')::bigint, step_count = (s->>'step_count')::bigint,
            total_tokens = (s->>'total_tokens')::bigint, cost = (s->>'cost')::float8
        WHERE id = c->>'run_id' AND token = c->>'token' AND lease_until IS NOT NULL
            AND length = first AND phase = new_phase AND signals_sent = signals_acked
            AND wake_at_ms IS NULL
        RETURNING number INTO run_number;
        IF FOUND THEN
            IF current_setting('synchronous_commit') = 'off' THEN
                SET LOCAL synchronous_commit = on;
            END IF;
            INSERT INTO turnwheel_appends VALUES (run_number, stop, packed);
            RETURN NULL;
        END IF;
    END IF;

    run := turnwheel_lock(c->>'run_id');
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
            RETURN turnwheel_accept(run);  -- This commit is already stored.
        END IF;
        RETURN turnwheel_refuse(run);
    END IF;

    IF stop > first THEN
        INSERT INTO turnwheel_appends VALUES (run.number, stop, packed);
    END IF;
    IF new_checkpoint IS NOT NULL THEN
        INSERT INTO turnwheel_appends VALUES (run.number, -stop, new_checkpoint)
        ON CONFLICT DO NOTHING;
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
    IF releases AND run.lease_until IS NOT NULL THEN
        new_phase := new_phase | 1;  -- If the writer dies, a worker must take in the signals.
    END IF;
    IF (run.phase, run.wake_at_ms) IS DISTINCT FROM (new_phase, new_wake) THEN
        PERFORM turnwheel_untag(run);
        run.phase := new_phase;
        run.wake_at_ms := new_wake;
        INSERT INTO turnwheel_tags
        SELECT unnest(run.tags), phase, at_ms, run.number FROM turnwheel_places(run);
    END IF;
    UPDATE turnwheel_runs SET
        length = stop, token = c->>'token', lease_until = run.lease_until,
        signals_acked = run.signals_acked, phase = new_phase, status = s->>'status',
        seq = (s->>'seq')::bigint, updated_at_ms = (s->>'updated_at_ms')::bigint,
        step_count = (s->>'step_count')::bigint, total_tokens = (s->>'total_tokens')::bigint,
        cost = (s->>'cost')::float8, wake_at_ms = new_wake
    WHERE number = run.number;
    RETURN turnwheel_accept(run);
END $$;

-- Null seconds free the lease.
CREATE OR REPLACE FUNCTION turnwheel_lease(run_id text, holder text, seconds float8) RETURNS turnwheel_reply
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

-- Takes [[run id, token, seconds], ...], and replies only for those that are refused or have signals.
CREATE OR REPLACE FUNCTION turnwheel_renew(leases jsonb)
RETURNS TABLE (place bigint, accepted boolean, run_length bigint, signals bigint[], data bytea[])
LANGUAGE plpgsql AS $$
DECLARE
    lease jsonb;
    run turnwheel_runs;
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    -- A batch of appends locks its runs in this order too, so the two cannot deadlock.
    FOR lease, place IN
        SELECT value, ordinality - 1 FROM jsonb_array_elements(leases) WITH ORDINALITY
        ORDER BY (value->>0) COLLATE "C"
    LOOP
        UPDATE turnwheel_runs SET lease_until = turnwheel_now() + (lease->>2)::float8
        WHERE id = lease->>0 AND token = lease->>1 AND lease_until IS NOT NULL
        RETURNING * INTO run;
        IF NOT FOUND THEN
            SELECT * INTO run FROM turnwheel_runs WHERE id = lease->>0;
            RETURN QUERY SELECT place, * FROM turnwheel_refuse(run);
        ELSIF run.signals_sent > run.signals_acked THEN
            RETURN QUERY SELECT place, * FROM turnwheel_accept(run);
        END IF;
    END LOOP;
END $$;

-- Returns whether the run exists.
CREATE OR REPLACE FUNCTION turnwheel_signal(run_id text, new_nonce text, new_data bytea) RETURNS boolean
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
CREATE OR REPLACE FUNCTION turnwheel_delete(run_id text, run_number bigint) RETURNS void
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

-- Returns the checkpoints, then a row without data that says how many snapshots they cover, then
-- the appends from there to `stop`. As a stable function, it sees one moment throughout.
CREATE OR REPLACE FUNCTION turnwheel_read_checkpointed(run_id text, stop bigint)
RETURNS TABLE (up_to bigint, bytes bytea) LANGUAGE plpgsql STABLE AS $$
DECLARE
    run_number bigint;
    covered bigint := 0;
BEGIN
    SELECT number, least(length, stop) INTO run_number, stop FROM turnwheel_runs WHERE id = run_id;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    FOR up_to, bytes IN
        SELECT -length, snapshots FROM turnwheel_appends
        WHERE number = run_number AND length BETWEEN -stop AND -1 ORDER BY length DESC
    LOOP
        covered := up_to;
        RETURN NEXT;
    END LOOP;
    RETURN QUERY SELECT covered, NULL::bytea;
    -- The append that holds `stop` may go on past it.
    SELECT length INTO stop FROM turnwheel_appends
    WHERE number = run_number AND length >= stop ORDER BY length LIMIT 1;
    RETURN QUERY SELECT length, snapshots FROM turnwheel_appends
    WHERE number = run_number AND length > covered AND length <= stop ORDER BY length;
END $$;
