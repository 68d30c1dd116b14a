//! The flags for signatures and policies, and those of `inventory`.

use std::path::PathBuf;

use clap::{Args, builder::BoolishValueParser};
use modelcache_manifest::Name;

use super::{KubeArgs, parse_path};

#[derive(Args)]
#[command(next_help_heading = "Approval")]
pub struct SignerArgs {
    /// Accept the model only if this public key has signed it, or a certificate below this root;
    /// with several, one is enough
    #[arg(long, value_parser = parse_path, value_name = "PEM")]
    pub signer: Vec<PathBuf>,
    /// The email address, DNS name or URI that a signer's certificate must have
    #[arg(long, value_name = "NAME")]
    pub signer_identity: Option<String>,
    #[command(flatten)]
    pub files: PolicyFileArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Approval")]
pub struct PolicyFileArgs {
    /// Apply the ModelPolicies in this YAML file; a cluster takes them from its API instead
    #[arg(long, value_parser = parse_path, value_name = "FILE")]
    pub policy: Vec<PathBuf>,
}

#[derive(Args)]
pub struct InventoryArgs {
    /// The pods' namespace [default: that of the kubeconfig's context]
    #[arg(short, long)]
    pub namespace: Option<Name>,
    /// List the pods of every namespace
    #[arg(short = 'A', long, value_parser = BoolishValueParser::new())]
    pub all_namespaces: bool,
    /// Print a CycloneDX 1.6 document
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub cyclonedx: bool,
    #[command(flatten)]
    pub kube: KubeArgs,
}
