//! Defines the command line. Every flag has an environment variable, whose name is `MODELCACHE_`
//! followed by the flag's name.
//!
//! The doc comments on commands and on fields are the text of `--help`.

mod admin;
mod kernels;
mod policy;
mod shared;
mod uploads;

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{
    Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum,
    builder::BoolishValueParser,
};
use modelcache_manifest::{Amount, Name, NodeName};

pub use self::{admin::*, kernels::*, policy::*, shared::*, uploads::*};

/// The default address of a daemon, and of `serve`.
pub const NODE_ADDRESS: &str = "127.0.0.1:7070";
/// The default address of a control plane that runs alone.
pub const CONTROL_PLANE_ADDRESS: &str = "127.0.0.1:7071";

const AFTER_HELP: &str = "Examples:
  modelcache pull sentence-transformers/all-MiniLM-L6-v2 --exclude 'onnx/*'
  modelcache serve hf://HuggingFaceTB/SmolLM2-135M-Instruct
  modelcache lookup HuggingFaceTB/SmolLM2-135M-Instruct

Exit status is 0 for success, 1 for a failure or a miss, 2 for wrong usage, and 101 for a bug in \
modelcache.";

/// A node-level model cache: verified weights on every node that needs them
#[derive(Parser)]
#[command(name = "modelcache", version, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The format of reports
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
    /// The format of log lines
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
    Pull(PullArgs),
    /// Show what a source resolves to, and download nothing
    Plan(PlanArgs),
    /// Send a folder to a fleet or a cluster, as a model's next revision
    Push(PushArgs),
    /// Write models to one file, to carry them to a site that cannot reach their origin
    Export(ExportArgs),
    /// Take in an export, so that its sources resolve with no origin
    Import(ImportArgs),
    /// Run a control plane and one daemon, in one process on one port
    Serve(ServeArgs),
    /// Run the control plane, which assigns models to node groups
    Controlplane(ControlPlaneArgs),
    /// Run a node's daemon, which fetches its models and answers lookups
    Daemon(DaemonArgs),
    /// Print a model's folder if it is cached on this node; exit with 1 if not
    Lookup(LookupArgs),
    /// Wait until a model is on every node of its groups, or on one daemon's node
    Wait(WaitArgs),
    /// List the models on each node, and why each is kept
    Ls(LsArgs),
    /// Read and hash cached models; exit with 1 if one is damaged
    Verify(VerifyArgs),
    /// Remove cached models that are neither assigned nor in use
    Gc(GcArgs),
    /// Check disks, permissions, origins, peers and the cluster's set-up, and suggest fixes
    Doctor(DoctorArgs),
    /// After a control plane's state was lost or restored, drop the copies that it does not know
    AcceptState(AcceptStateArgs),
    /// Say whether a pod found its models and kernels, how long it waited, and what caused a miss
    Why(WhyArgs),
    /// List which pods have which revisions, with their sources, digests and signers
    Inventory(InventoryArgs),
    /// Convert KServe's LocalModel manifests to modelcache's, and say what is not carried over
    Convert(ConvertArgs),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Set a cache folder's owner and mode; the prepare Job runs this
    #[command(hide = true)]
    Prepare(PrepareArgs),
    /// Empty a cache folder; the purge Job runs this
    #[command(hide = true)]
    Purge { folder: PathBuf },
    /// Copy the files of a former cache folder into a cache; the Job of a FormerCache runs this
    #[command(hide = true)]
    Adopt(AdoptArgs),
    /// Download a source into a folder; a writer with no container of its own runs this
    #[command(hide = true)]
    Write(WriteArgs),
    /// Send the files of a volume to its model; the Job of a pvc:// source runs this
    #[command(hide = true)]
    ReadVolume(ReadVolumeArgs),
    /// Stop the control plane and tear down every node group; the chart's hook runs this
    #[command(hide = true)]
    Uninstall(ClusterArgs),
    /// Wait until a pod's models are complete; the init container that the webhook adds runs this
    #[command(hide = true)]
    AwaitMounts(AwaitMountsArgs),
    /// Copy this program into a pod that has a compile cache; its first init container runs this
    #[command(hide = true)]
    InstallTools { folder: PathBuf },
    /// Fill a pod's compile cache; an init container that the webhook adds runs this
    #[command(hide = true)]
    RestoreKernels(RestoreKernelsArgs),
    /// Upload a pod's compile cache; a container that the webhook adds runs this
    #[command(hide = true)]
    SaveKernels(SaveKernelsArgs),
    /// Wait until the daemons work with the chart's new values; the chart's hook runs this
    #[command(hide = true)]
    AwaitDaemons(ClusterArgs),
    /// Create or upgrade the resource definitions; the chart's hook runs this
    #[command(hide = true)]
    ApplyCrds,
}

#[derive(Args)]
pub struct PullArgs {
    /// The model's source: hf://owner/model[/path][@revision], owner/model, a huggingface.co page,
    /// s3://, gs://, az://, oci://, or a file's URL
    pub uri: String,
    /// Take files from this folder or Hugging Face cache where their bytes are right; it is only
    /// read
    #[arg(long, value_parser = parse_path, value_name = "DIR")]
    pub from: Option<PathBuf>,
    #[command(flatten)]
    pub filter: FilterArgs,
    #[command(flatten)]
    pub approval: SignerArgs,
    #[command(flatten)]
    pub cache: CacheArgs,
}

#[derive(Args)]
pub struct PlanArgs {
    /// The model's source: hf://owner/model[/path][@revision], owner/model, a huggingface.co page,
    /// s3://, gs://, az://, oci://, or a file's URL
    pub uri: String,
    /// In Kubernetes, the namespace whose policies to check [default: that of the kubeconfig's
    /// context]
    #[arg(short, long)]
    pub namespace: Option<Name>,
    #[command(flatten)]
    pub filter: FilterArgs,
    #[command(flatten)]
    pub approval: SignerArgs,
    #[command(flatten)]
    pub origins: OriginArgs,
    #[command(flatten)]
    pub kube: KubeArgs,
}

#[derive(Args)]
pub struct ServeArgs {
    /// Models to fetch; each one's folder is printed when it is complete
    #[arg(value_name = "URI")]
    pub uris: Vec<String>,
    /// The address on which all services listen
    #[arg(long, default_value = NODE_ADDRESS, value_parser = parse_address, value_name = "ADDR")]
    pub listen: SocketAddr,
    /// This node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub node: Option<NodeName>,
    /// This node's group
    #[arg(long, default_value = "default")]
    pub group: Name,
    #[command(flatten)]
    pub peers: PeerArgs,
    #[command(flatten)]
    pub filter: FilterArgs,
    #[command(flatten)]
    pub cache: CacheArgs,
    #[command(flatten)]
    pub upkeep: UpkeepArgs,
    #[command(flatten)]
    pub hub: HubArgs,
    #[command(flatten)]
    pub policies: PolicyFileArgs,
    #[command(flatten)]
    pub server_tls: ServerTlsArgs,
    #[command(flatten)]
    pub access: AccessArgs,
}

#[derive(Args)]
pub struct ControlPlaneArgs {
    /// The address on which the ControlPlane and Fleet services listen
    #[arg(
        long,
        default_value = CONTROL_PLANE_ADDRESS,
        value_parser = parse_address,
        value_name = "ADDR"
    )]
    pub listen: SocketAddr,
    /// In Kubernetes, a second address that serves the same, for the API server to reach
    #[arg(long, conflicts_with = "state_dir", value_parser = parse_address, value_name = "ADDR")]
    pub webhook_listen: Option<SocketAddr>,
    /// Run without Kubernetes, and keep assignments in this folder
    #[arg(long, value_parser = parse_path, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Without Kubernetes, how long a node stays in its group after its daemon disconnects
    #[arg(long, default_value = "30s", value_parser = parse_duration, value_name = "TIME")]
    pub node_timeout: Duration,
    #[command(flatten)]
    pub policies: PolicyFileArgs,
    #[command(flatten)]
    pub origins: OriginArgs,
    #[command(flatten)]
    pub server_tls: ServerTlsArgs,
    #[command(flatten)]
    pub access: AccessArgs,
    #[command(flatten)]
    pub cluster: ClusterArgs,
}

/// The flags that the Helm chart sets on the control plane and on the uninstall hook.
#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct ClusterArgs {
    /// The namespace of the control plane and the daemons
    #[arg(long, value_name = "NAME")]
    pub pod_namespace: Option<Name>,
    /// This replica's name in the Lease
    #[arg(long, value_name = "NAME")]
    pub pod_name: Option<String>,
    /// The IP address at which other replicas reach this one
    #[arg(long, value_name = "IP")]
    pub pod_ip: Option<IpAddr>,
    /// The namespace where Jobs run
    #[arg(long, default_value = "modelcache-init", value_name = "NAME")]
    pub init_namespace: Name,
    /// The namespaces whose models may use the nodes' own cloud identity; _cluster means
    /// ClusterCachedModels
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    pub instance_identity_for: Vec<String>,
    /// The chart's settings for daemons
    #[arg(long, default_value = "{}", value_name = "JSON")]
    pub daemon_defaults: String,
    /// The chart's settings for the container that the webhook adds
    #[arg(long, default_value = "{}", value_name = "JSON")]
    pub webhook_settings: String,
    /// The image from which pods that have a compile cache get this program
    #[arg(long, default_value = "modelcache", value_name = "IMAGE")]
    pub compile_cache_image: String,
    /// How long a compile cache stays after a pod last had its key
    #[arg(long, default_value = "14d", value_parser = parse_duration, value_name = "TIME")]
    pub keep_unused_compile_caches: Duration,
    /// How many compile caches one namespace keeps
    #[arg(long, default_value_t = 32, value_name = "N")]
    pub max_compile_caches: usize,
    /// The cluster's DNS domain, for the names in certificates
    #[arg(long, default_value = "cluster.local", value_name = "DOMAIN")]
    pub cluster_domain: String,
    /// Remove a group's files from its nodes when the group is deleted
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub purge_on_delete: bool,
}

#[derive(Args)]
pub struct ConvertArgs {
    /// YAML or JSON files; - is standard input
    #[arg(default_value = "-", value_name = "FILE")]
    pub files: Vec<String>,
}

#[derive(Args)]
pub struct WriteArgs {
    pub uri: String,
    pub folder: PathBuf,
    #[command(flatten)]
    pub filter: FilterArgs,
    #[command(flatten)]
    pub origins: OriginArgs,
}

#[derive(Args)]
pub struct PrepareArgs {
    pub folder: PathBuf,
    #[arg(long)]
    pub uid: u32,
    #[arg(long)]
    pub gid: Option<u32>,
    /// The node's group, for messages
    #[arg(long)]
    pub group: Option<Name>,
    /// Wait until the folder's disk is not the kubelet's, and create the folder
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub require_mount: bool,
}

#[derive(Args)]
pub struct AdoptArgs {
    pub folder: PathBuf,
    #[arg(long, value_name = "DIR")]
    pub from: PathBuf,
    #[arg(long, value_name = "SIZE")]
    pub limit: Option<Amount>,
    #[arg(long, value_name = "SIZE")]
    pub keep_free: Amount,
}

#[derive(Args)]
pub struct AwaitMountsArgs {
    /// Each is FOLDER/REVISION:PATH: a revision or a link in a model's folder, and the path at
    /// which the pod's containers mount it
    #[arg(required = true)]
    pub mounts: Vec<String>,
    /// Link the models into this folder, in the layout of the Hugging Face client's cache
    #[arg(long, value_name = "DIR")]
    pub hub_cache: Option<PathBuf>,
    /// Write to this file which models were not here at first
    #[arg(long, value_name = "FILE")]
    pub report_to: Option<PathBuf>,
    /// Also do what install-tools does
    #[arg(long, value_name = "DIR")]
    pub install_tools: Option<PathBuf>,
}

#[derive(Args)]
pub struct DaemonArgs {
    /// The address on which the NodeCache service listens
    #[arg(long, default_value = NODE_ADDRESS, value_parser = parse_address, value_name = "ADDR")]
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
    /// Run in Kubernetes: serve TLS with a certificate from the control plane, and require pods to
    /// send their tokens
    #[arg(long, conflicts_with = "tls_cert", value_parser = BoolishValueParser::new())]
    pub in_cluster: bool,
    /// In Kubernetes, wait until the cache folder is on another disk than the kubelet's
    #[arg(long, requires = "in_cluster", value_parser = BoolishValueParser::new())]
    pub require_mount: bool,
    /// In Kubernetes, give the prepare Job time to make the cache folder writable
    #[arg(long, requires = "in_cluster", value_parser = BoolishValueParser::new())]
    pub await_prepare: bool,
    #[command(flatten)]
    pub peers: PeerArgs,
    #[command(flatten)]
    pub cache: CacheArgs,
    #[command(flatten)]
    pub upkeep: UpkeepArgs,
    #[command(flatten)]
    pub hub: HubArgs,
    #[command(flatten)]
    pub server_tls: ServerTlsArgs,
    #[command(flatten)]
    pub client: ClientArgs,
}

/// Gives every flag of a command and of its subcommands an environment variable.
fn with_variables(command: clap::Command) -> clap::Command {
    command
        .mut_args(with_variable)
        .mut_subcommands(with_variables)
}

fn with_variable(arg: clap::Arg) -> clap::Arg {
    let Some(flag) = arg.get_long() else {
        return arg;
    };
    let variable = format!("MODELCACHE_{}", flag.to_uppercase().replace('-', "_"));

    // An empty variable counts as unset, as it does for most tools.
    if std::env::var_os(&variable).is_some_and(|value| value.is_empty()) {
        return arg;
    }
    arg.env(variable).hide_env_values(true)
}

/// Whether this process runs as `kubectl modelcache`. kubectl finds a plugin by its file name.
pub fn is_kubectl_plugin() -> bool {
    let program = std::env::args_os().next();
    program.is_some_and(|path| Path::new(&path).ends_with("kubectl-modelcache"))
}

pub fn command() -> clap::Command {
    with_variables(Cli::command())
}

/// Parses this process's arguments. It exits on wrong usage, and after `--help` or `--version`.
pub fn parse() -> Cli {
    let matches = command().get_matches();
    Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}
