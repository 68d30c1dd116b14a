//! Builds the Kubernetes objects that more than one controller needs. No I/O.

pub mod daemon_settings;
pub mod metadata;
pub mod pod;
pub mod volume;
