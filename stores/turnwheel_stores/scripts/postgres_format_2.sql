ALTER TABLE turnwheel_runs ADD COLUMN wake_at_ms bigint;
DROP FUNCTION IF EXISTS turnwheel_append(jsonb, bytea);
