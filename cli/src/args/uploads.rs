//! Defines the arguments of the commands that send or carry models that have no origin.

use std::path::PathBuf;

use clap::Args;
use modelcache_manifest::{Collection, HubName, Name, NodeName, RelPath};

use super::{CacheArgs, ClientArgs, FilterArgs, KubeArgs, SignerArgs, parse_path};

#[derive(Args)]
pub struct PushArgs {
    /// The folder to send, or one file
    #[arg(value_parser = parse_path, value_name = "DIR")]
    pub folder: PathBuf,
    /// The model's name; it is created if it does not exist
    #[arg(long)]
    pub name: Name,
    #[command(flatten)]
    pub files: PatternArgs,
    #[command(flatten)]
    pub destination: DestinationArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Files")]
pub struct PatternArgs {
    /// Send only the files that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<String>,
    /// Leave out the files that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
}

/// The fleet or the cluster that `push` or `import` sends to, and the model's settings there.
#[derive(Args)]
#[command(next_help_heading = "Destination")]
pub struct DestinationArgs {
    /// A node group that the model is to be on; may be repeated [default for a new model: default]
    #[arg(long, value_name = "GROUP")]
    pub group: Vec<Name>,
    /// The model's namespace [default: "default", or in Kubernetes that of the kubeconfig's
    /// context]
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// Put the model in this collection
    #[arg(long, value_name = "NAME")]
    pub collection: Option<Collection>,
    /// The name by which Hugging Face clients find the model
    #[arg(long, value_name = "OWNER/MODEL")]
    pub hub_name: Option<HubName>,
    /// The node that receives the files [default: one that has the last revision]
    #[arg(long, value_name = "NAME")]
    pub node: Option<NodeName>,
    /// The control plane to ask [default: 127.0.0.1:7071, else `serve` on 127.0.0.1:7070]
    #[arg(long, value_name = "URL")]
    pub control_plane: Option<String>,
    #[command(flatten)]
    pub kube: KubeArgs,
    #[command(flatten)]
    pub client: ClientArgs,
}

#[derive(Args)]
pub struct ExportArgs {
    /// The name of a cached model, or a source, which is pulled unless it is cached
    #[arg(required = true, value_name = "MODEL")]
    pub models: Vec<String>,
    /// The file to write; - is standard output
    #[arg(long, value_parser = parse_path, value_name = "FILE")]
    pub to: PathBuf,
    /// Take the models from this namespace [default: any]
    #[arg(short, long)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub filter: FilterArgs,
    #[command(flatten)]
    pub approval: SignerArgs,
    #[command(flatten)]
    pub cache: CacheArgs,
}

#[derive(Args)]
pub struct ImportArgs {
    /// What `export` wrote, or a cache folder
    #[arg(value_parser = parse_path, value_name = "FILE")]
    pub file: PathBuf,
    /// The model's name, if FILE has one model [default: that of each model with its source, or
    /// else the one that it had]
    #[arg(long)]
    pub name: Option<Name>,
    #[command(flatten)]
    pub destination: DestinationArgs,
    #[command(flatten)]
    pub cache: CacheArgs,
}

#[derive(Args)]
pub struct ReadVolumeArgs {
    pub volume: PathBuf,
    #[arg(long)]
    pub path: Option<RelPath>,
    #[arg(long)]
    pub name: Name,
    #[command(flatten)]
    pub files: PatternArgs,
    #[command(flatten)]
    pub destination: DestinationArgs,
}
