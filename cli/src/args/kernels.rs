//! Defines the arguments of the containers that the webhook adds for a compile cache.

use std::path::PathBuf;

use clap::{Args, builder::BoolishValueParser};

#[derive(Args)]
pub struct RestoreKernelsArgs {
    /// Write to this file whether it was a hit
    #[arg(long, value_name = "FILE")]
    pub report_to: PathBuf,
    #[command(flatten)]
    pub daemon: NodeDaemonArgs,
}

#[derive(Args)]
pub struct SaveKernelsArgs {
    /// After SIGTERM, upload what a server that has succeeded has left
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub after_server: bool,
    #[command(flatten)]
    pub daemon: NodeDaemonArgs,
}

/// How a pod reaches its node's daemon.
#[derive(Args)]
pub struct NodeDaemonArgs {
    #[arg(long, value_name = "URL")]
    pub daemon: String,
    #[arg(long, value_name = "PEM")]
    pub ca_pem: String,
    #[arg(long, value_name = "FILE")]
    pub token_file: PathBuf,
}
