-- A checkpoint is now a row of turnwheel_appends, whose `length` is minus the number of snapshots
-- that it covers. So the grants and row policies that guard a run's snapshots guard it too.
-- Release 0.2 kept checkpoints in a table that lacked those policies. They are derived, and others
-- may have changed them, so each long run makes them again.
DROP TABLE IF EXISTS turnwheel_checkpoints;
DROP FUNCTION IF EXISTS turnwheel_step;
