//! Runs writers as Jobs in the init namespace.
//!
//! One run goes through these steps:
//!
//! 1. `policy/writer.rs` chooses a node, and the daemon there opens a folder for the run
//!    (`daemon/src/replicas/writer_run.rs`).
//! 2. [`plan`] creates the run's volume, claim, Secret and Job. [`secrets`] has read the keys, and
//!    `pod` builds the Job's pod.
//! 3. `job_state` tells the policy how the Job is doing. After a success, the daemon publishes.
//! 4. The garbage collector deletes the run's objects.
//!
//! The run's stage is stored in the model's status, so a new leader continues it.

mod job_state;
pub mod plan;
mod pod;
pub mod secrets;
