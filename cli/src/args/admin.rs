//! Defines the arguments of the commands that inspect or maintain a cache.

use std::{path::PathBuf, time::Duration};

use clap::{Args, builder::BoolishValueParser};
use modelcache_manifest::Name;

use super::shared::{ClientArgs, FilterArgs, OriginArgs, parse_duration, parse_path};

#[derive(Args)]
pub struct LookupArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The daemon to ask [default: 127.0.0.1:7070 if one runs there, else the default cache folder]
    #[arg(long, value_name = "URL")]
    pub daemon: Option<String>,
    /// Read this cache folder instead of asking a daemon
    #[arg(long, value_parser = parse_path, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    #[command(flatten)]
    pub client: ClientArgs,
}

#[derive(Args)]
pub struct WaitArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The control plane to ask [default: 127.0.0.1:7071, else `serve` on 127.0.0.1:7070]
    #[arg(long, value_name = "URL")]
    pub control_plane: Option<String>,
    /// Wait only until this daemon's node has the model
    #[arg(long, value_name = "URL")]
    pub daemon: Option<String>,
    /// Wait for at least this many nodes
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub nodes: u32,
    /// Give up after this long [default: never]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub kube: KubeArgs,
    #[command(flatten)]
    pub client: ClientArgs,
}

#[derive(Args)]
pub struct LsArgs {
    /// List only this namespace
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// List the control plane's models instead of the copies on each node
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub models: bool,
    /// In Kubernetes, list the node groups that the namespace may use
    #[arg(long, conflicts_with = "models", value_parser = BoolishValueParser::new())]
    pub groups: bool,
    /// Ask only this daemon
    #[arg(long, value_name = "URL")]
    pub daemon: Option<String>,
    #[command(flatten)]
    pub target: TargetArgs,
}

#[derive(Args)]
pub struct VerifyArgs {
    /// A model's name [default: all]
    pub model: Option<Name>,
    /// Verify only the models in this namespace
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// Download the damaged pieces again, and wait until the repair ends
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub repair: bool,
    #[command(flatten)]
    pub target: TargetArgs,
    #[command(flatten)]
    pub origins: OriginArgs,
}

#[derive(Args)]
pub struct GcArgs {
    /// List what would be removed, and remove nothing
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub dry_run: bool,
    /// Also remove the latest copy of each pulled model
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub pulled: bool,
    #[command(flatten)]
    pub target: TargetArgs,
}

#[derive(Args)]
pub struct AcceptStateArgs {
    /// The control plane whose state is meant as it is
    #[arg(long, value_name = "URL")]
    pub control_plane: String,
    #[command(flatten)]
    pub client: ClientArgs,
}

#[derive(Args)]
pub struct WhyArgs {
    /// The pod, as pod/NAME
    pub pod: String,
    /// The pod's namespace [default: that of the kubeconfig's context]
    #[arg(short, long)]
    pub namespace: Option<Name>,
    #[command(flatten)]
    pub kube: KubeArgs,
}

/// The model that `lookup` or `wait` asks about.
#[derive(Args)]
pub struct ModelArgs {
    /// A model's source, or its name
    pub model: String,
    /// The model's namespace [default: "default", or in Kubernetes that of the kubeconfig's
    /// context]
    #[arg(short, long)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub filter: FilterArgs,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// In Kubernetes, check only this namespace's models and pods [default: all that you may see]
    #[arg(short, long)]
    pub namespace: Option<Name>,
    #[command(flatten)]
    pub target: TargetArgs,
}

/// The control plane or the cache folder that `ls`, `verify`, `gc` or `doctor` works on.
#[derive(Args)]
pub struct TargetArgs {
    /// The control plane to ask [default: the one on 127.0.0.1 if one runs there, else the default
    /// cache folder]
    #[arg(long, value_name = "URL")]
    pub control_plane: Option<String>,
    /// Work only on this node
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Work on this cache folder instead of asking a control plane
    #[arg(long, value_parser = parse_path, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    #[command(flatten)]
    pub kube: KubeArgs,
    #[command(flatten)]
    pub client: ClientArgs,
}

/// How to reach a Kubernetes cluster from outside it.
#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubeArgs {
    /// Use the cluster of the kubeconfig, as `kubectl modelcache` always does
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub kube: bool,
    /// The kubeconfig to use [default: KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_parser = parse_path, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use [default: the current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace where modelcache is installed
    #[arg(long, default_value = "modelcache", value_name = "NAME")]
    pub install_namespace: Name,
}
