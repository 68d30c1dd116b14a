//! The commands that ask about a cache, or look after one.

use std::{path::PathBuf, time::Duration};

use clap::{Args, builder::BoolishValueParser};
use modelcache_manifest::Name;

use super::shared::{Client, Filter, OriginRules, duration, path};

#[derive(Args)]
pub struct Lookup {
    #[command(flatten)]
    pub subject: Subject,
    /// The daemon to ask [default: 127.0.0.1:7070 if one runs there, else the default cache folder]
    #[arg(long, value_name = "URL")]
    pub daemon: Option<String>,
    /// Read this cache folder instead of asking a daemon
    #[arg(long, value_parser = path, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Args)]
pub struct Wait {
    #[command(flatten)]
    pub subject: Subject,
    /// The control plane to ask [default: 127.0.0.1:7071, else the one of `serve` on 127.0.0.1:7070]
    #[arg(long, value_name = "URL")]
    pub control_plane: Option<String>,
    /// Wait for a hit on this daemon instead
    #[arg(long, value_name = "URL")]
    pub daemon: Option<String>,
    /// Wait for at least this many nodes
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub nodes: u32,
    /// Give up after this long [default: never]
    #[arg(long, value_parser = duration, value_name = "TIME")]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub kube: Kube,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Args)]
pub struct Ls {
    /// List only this namespace
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// List the control plane's models, and not what each node holds
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub models: bool,
    /// Ask this one daemon
    #[arg(long, value_name = "URL")]
    pub daemon: Option<String>,
    #[command(flatten)]
    pub scope: Scope,
}

#[derive(Args)]
pub struct Verify {
    /// A model's name [default: all]
    pub model: Option<Name>,
    /// Only this namespace
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// Fetch the bad pieces, and wait for that
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub repair: bool,
    #[command(flatten)]
    pub scope: Scope,
    #[command(flatten)]
    pub origins: OriginRules,
}

#[derive(Args)]
pub struct Gc {
    /// Say what would go, and remove nothing
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub dry_run: bool,
    /// In a cache folder, also remove the latest copy of each pulled model
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub pulled: bool,
    #[command(flatten)]
    pub scope: Scope,
}

#[derive(Args)]
pub struct Why {
    /// pod/NAME
    pub pod: String,
    /// The pod's namespace [default: the context's]
    #[arg(short, long)]
    pub namespace: Option<Name>,
    #[command(flatten)]
    pub kube: Kube,
}

#[derive(Args)]
pub struct Subject {
    /// A model's source, or its name
    pub model: String,
    /// The model's namespace [default: default, or the context's]
    #[arg(short, long)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub filter: Filter,
}

#[derive(Args)]
pub struct Scope {
    /// The control plane to go through [default: one on 127.0.0.1 if it runs, else the default cache folder]
    #[arg(long, value_name = "URL")]
    pub control_plane: Option<String>,
    /// Only this node
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Work on this cache folder instead
    #[arg(long, value_parser = path, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    #[command(flatten)]
    pub kube: Kube,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct Kube {
    /// Use the cluster of the kubeconfig, as `kubectl modelcache` always does
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub kube: bool,
    /// [default: KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_parser = path, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// [default: the current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace where modelcache is installed
    #[arg(long, default_value = "modelcache", value_name = "NAME")]
    pub install_namespace: Name,
}
