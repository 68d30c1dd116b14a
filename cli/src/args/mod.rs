//! The command line. Every flag has a variable of the same name, with `MODELCACHE_` in front.

mod admin;
mod shared;

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::{
    Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum,
    builder::BoolishValueParser,
};
use modelcache_manifest::{Name, NodeName};

pub use self::{admin::*, shared::*};

pub const NODE_ADDRESS: &str = "127.0.0.1:7070";
pub const CONTROL_PLANE_ADDRESS: &str = "127.0.0.1:7071";

const EXAMPLES: &str = "Examples:
  modelcache pull sentence-transformers/all-MiniLM-L6-v2 --exclude 'onnx/*'
  modelcache serve hf://HuggingFaceTB/SmolLM2-135M-Instruct
  modelcache lookup HuggingFaceTB/SmolLM2-135M-Instruct

Exit status is 0 for success, 1 for a failure or a miss, and 2 for wrong usage.";

/// A node-level model cache: verified weights on every node that needs them
#[derive(Parser)]
#[command(name = "modelcache", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The form of a report
    #[arg(
        short,
        long,
        global = true,
        value_enum,
        default_value_t,
        help_heading = "Output"
    )]
    pub output: Output,
    /// How much to log: error, warn, info or debug
    #[arg(
        long,
        global = true,
        default_value = "info",
        value_name = "LEVEL",
        help_heading = "Output"
    )]
    pub log: tracing::Level,
    /// The form of log lines
    #[arg(
        long,
        global = true,
        value_enum,
        default_value_t,
        value_name = "FORM",
        help_heading = "Output"
    )]
    pub log_format: Output,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Output {
    #[default]
    Text,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// Fetch and verify a model, and print its folder
    Pull(Pull),
    /// Show what a source resolves to, and download nothing
    Plan(Plan),
    /// Run a control plane and one daemon, in one process on one port
    Serve(Serve),
    /// Run the control plane, which assigns models to node groups
    Controlplane(Controlplane),
    /// Run a node's daemon, which fetches its models and answers lookups
    Daemon(Daemon),
    /// Print a model's folder if it is cached here; exit with 1 if not
    Lookup(Lookup),
    /// Wait until a model is on every node of its groups, or on one daemon's node
    Wait(Wait),
    /// List what each node holds, and why
    Ls(Ls),
    /// Read and hash cached models; exit with 1 if one is damaged
    Verify(Verify),
    /// Remove what is neither assigned nor in use
    Gc(Gc),
    /// Check disks, permissions, origins, peers and the cluster's set-up, and give remedies
    Doctor(Scope),
    /// Say whether a pod found its models on its node, why not, and how long it waited
    Why(Why),
    /// Turn KServe's LocalModel manifests into ours, and say what is not carried over
    Convert(Convert),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Set a cache folder's owner and mode; the prepare Job runs this
    #[command(hide = true)]
    Prepare(Prepare),
    /// Empty a cache folder; the purge Job runs this
    #[command(hide = true)]
    Purge { folder: PathBuf },
    /// Download a source into a folder; a writer with no container of its own runs this
    #[command(hide = true)]
    Write(Write),
    /// Stop the control plane and take every group down; the chart's hook runs this
    #[command(hide = true)]
    Uninstall(Cluster),
    /// Wait until mounted models are whole; the init container that the webhook adds runs this
    #[command(hide = true)]
    AwaitMounts(AwaitMounts),
    /// Create or upgrade the resource definitions; the chart's hook runs this
    #[command(hide = true)]
    ApplyCrds,
}

#[derive(Args)]
pub struct Pull {
    /// hf://owner/model[/path][@revision], owner/model, a huggingface.co page, s3://, gs://, az://, oci://, or a file's URL
    pub uri: String,
    #[command(flatten)]
    pub filter: Filter,
    #[command(flatten)]
    pub cache: Cache,
}

#[derive(Args)]
pub struct Plan {
    /// hf://owner/model[/path][@revision], owner/model, a huggingface.co page, s3://, gs://, az://, oci://, or a file's URL
    pub uri: String,
    #[command(flatten)]
    pub filter: Filter,
    #[command(flatten)]
    pub origins: OriginRules,
}

#[derive(Args)]
pub struct Serve {
    /// Models to fetch; each one's folder is printed when it is whole
    #[arg(value_name = "URI")]
    pub uris: Vec<String>,
    /// The address of all services
    #[arg(long, default_value = NODE_ADDRESS, value_parser = address, value_name = "ADDR")]
    pub listen: SocketAddr,
    /// This node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub node: Option<NodeName>,
    /// This node's group
    #[arg(long, default_value = "default")]
    pub group: Name,
    #[command(flatten)]
    pub peers: Peers,
    #[command(flatten)]
    pub filter: Filter,
    #[command(flatten)]
    pub cache: Cache,
    #[command(flatten)]
    pub upkeep: Upkeep,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Args)]
pub struct Controlplane {
    /// The address of the ControlPlane and Fleet services
    #[arg(long, default_value = CONTROL_PLANE_ADDRESS, value_parser = address, value_name = "ADDR")]
    pub listen: SocketAddr,
    /// Run without Kubernetes, and keep assignments in this folder
    #[arg(long, value_parser = path, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Without Kubernetes, how long a node counts after its daemon has gone
    #[arg(long, default_value = "30s", value_parser = duration, value_name = "TIME")]
    pub node_timeout: Duration,
    #[command(flatten)]
    pub origins: OriginRules,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    pub cluster: Cluster,
}

/// The chart sets these.
#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct Cluster {
    /// The namespace of the control plane and the daemons
    #[arg(long, value_name = "NAME")]
    pub pod_namespace: Option<Name>,
    /// This replica's name in the Lease
    #[arg(long, value_name = "NAME")]
    pub pod_name: Option<String>,
    /// Where other replicas reach this one
    #[arg(long, value_name = "IP")]
    pub pod_ip: Option<IpAddr>,
    /// The namespace where Jobs run
    #[arg(long, default_value = "modelcache-init", value_name = "NAME")]
    pub init_namespace: Name,
    /// The namespaces whose models may use the nodes' own cloud identity; _cluster means ClusterCachedModels
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    pub instance_identity_for: Vec<String>,
    /// The chart's settings for daemons
    #[arg(long, default_value = "{}", value_name = "JSON")]
    pub daemon_defaults: String,
    /// Remove a group's files from its nodes when it is deleted
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub purge_on_delete: bool,
}

#[derive(Args)]
pub struct Convert {
    /// YAML or JSON files; - is standard input
    #[arg(default_value = "-", value_name = "FILE")]
    pub files: Vec<String>,
}

#[derive(Args)]
pub struct Write {
    pub uri: String,
    pub folder: PathBuf,
    #[command(flatten)]
    pub filter: Filter,
    #[command(flatten)]
    pub origins: OriginRules,
}

#[derive(Args)]
pub struct Prepare {
    pub folder: PathBuf,
    #[arg(long)]
    pub uid: u32,
    #[arg(long)]
    pub gid: Option<u32>,
}

#[derive(Args)]
pub struct AwaitMounts {
    /// A revision or link in a model's folder, then a colon and where the pod's containers mount it
    #[arg(required = true)]
    pub mounts: Vec<String>,
    /// Lay the models out in this folder as the Hub's client keeps them
    #[arg(long, value_name = "DIR")]
    pub hub_cache: Option<PathBuf>,
}

#[derive(Args)]
pub struct Daemon {
    /// The address of the NodeCache service
    #[arg(long, default_value = NODE_ADDRESS, value_parser = address, value_name = "ADDR")]
    pub listen: SocketAddr,
    /// The control plane's address
    #[arg(long, default_value = CONTROL_PLANE_ADDRESS, value_name = "URL")]
    pub control_plane: String,
    /// This node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub node: Option<NodeName>,
    /// This node's group
    #[arg(long, default_value = "default")]
    pub group: Name,
    /// Serve pods, with a certificate from the control plane, and require their tokens
    #[arg(long, conflicts_with = "tls_cert", value_parser = BoolishValueParser::new())]
    pub in_cluster: bool,
    #[command(flatten)]
    pub peers: Peers,
    #[command(flatten)]
    pub cache: Cache,
    #[command(flatten)]
    pub upkeep: Upkeep,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub client: Client,
}

fn with_variables(command: clap::Command) -> clap::Command {
    let named = |arg: clap::Arg| match arg.get_long() {
        Some(flag) => {
            let variable = format!("MODELCACHE_{}", flag.to_uppercase().replace('-', "_"));
            // An empty variable counts as unset, as it does for most tools.
            if std::env::var_os(&variable).is_some_and(|it| it.is_empty()) {
                arg
            } else {
                arg.env(variable).hide_env_values(true)
            }
        }
        None => arg,
    };
    command.mut_args(named).mut_subcommands(with_variables)
}

/// kubectl runs a plugin by the name of its file.
pub fn is_plugin() -> bool {
    std::env::args_os()
        .next()
        .is_some_and(|path| std::path::Path::new(&path).ends_with("kubectl-modelcache"))
}

pub fn command() -> clap::Command {
    with_variables(Cli::command())
}

pub fn parse() -> Cli {
    Cli::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit())
}
