//! The command line. Every flag has a variable of the same name, with `MODELCACHE_` in front.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum, builder::BoolishValueParser};
use modelcache_manifest::{Amount, Name, NodeName, Rate};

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
    #[arg(short, long, global = true, value_enum, default_value_t, help_heading = "Output")]
    pub output: Output,
    /// How much to log: error, warn, info or debug
    #[arg(long, global = true, default_value = "info", value_name = "LEVEL", help_heading = "Output")]
    pub log: tracing::Level,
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
    /// List the models of a daemon, a cache folder or a control plane
    Ls(Ls),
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
    pub identity: Identity,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Args)]
pub struct Lookup {
    #[command(flatten)]
    pub subject: Subject,
    #[command(flatten)]
    pub place: Place,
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
    pub client: Client,
}

#[derive(Args)]
pub struct Ls {
    /// List only this namespace
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// List a control plane's models instead of a node's
    #[arg(long, value_name = "URL")]
    pub control_plane: Option<String>,
    #[command(flatten)]
    pub place: Place,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Args)]
pub struct Subject {
    /// A model's source, or its name
    pub model: String,
    /// The model's namespace [default: default]
    #[arg(short, long)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub filter: Filter,
}

#[derive(Args)]
pub struct Place {
    /// The daemon to ask [default: 127.0.0.1:7070 if one runs there, else the default cache folder]
    #[arg(long, value_name = "URL")]
    pub daemon: Option<String>,
    /// Read this cache folder instead of asking a daemon
    #[arg(long, value_parser = path, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Files")]
pub struct Filter {
    /// Take only files that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<String>,
    /// Leave out files that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
    /// The digest that the one selected file must have
    #[arg(long, value_name = "HEX")]
    pub sha256: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Cache")]
pub struct Cache {
    /// The cache folder [default: ~/.cache/modelcache]
    #[arg(long, value_parser = path, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// The most that the cache may hold, such as 500Gi or 80% [default: no limit]
    #[arg(long, value_name = "SIZE")]
    pub limit: Option<Amount>,
    /// Start no download that would leave less than this free on the disk
    #[arg(long, default_value = "1%", value_name = "SIZE")]
    pub keep_free: Amount,
    /// Fail a download after this long without headway
    #[arg(long, default_value = "60s", value_parser = duration, value_name = "TIME")]
    pub retry_for: Duration,
    /// The most bytes a second to read from origins, such as 200M [default: no limit]
    #[arg(long, value_name = "RATE")]
    pub origin_bandwidth: Option<Rate>,
    #[command(flatten)]
    pub origins: OriginRules,
}

#[derive(Args)]
#[command(next_help_heading = "Peers")]
pub struct Peers {
    /// Where other daemons reach this one [default: the listening address, or the host name if that is 0.0.0.0]
    #[arg(long, value_name = "HOST[:PORT]")]
    pub advertise: Option<String>,
    /// Nodes read from peers of their own zone where they can
    #[arg(long, default_value = "", hide_default_value = true)]
    pub zone: String,
    /// The most bytes a second to read from peers, and as many to send to them [default: no limit]
    #[arg(long, value_name = "RATE")]
    pub peer_bandwidth: Option<Rate>,
}

#[derive(Args)]
#[command(next_help_heading = "Origins")]
pub struct OriginRules {
    /// Call only these hosts, such as huggingface.co,*.hf.co,minio:9000 [default: any]
    #[arg(long, value_delimiter = ',', value_name = "HOSTS")]
    pub allowed_origins: Vec<modelcache_origin::HostPattern>,
    /// Call no loopback or link-local address; in Kubernetes this is always so
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub deny_local_origins: bool,
    /// Replace a connection that brings less than 32 KiB in this time
    #[arg(long, default_value = "20s", value_parser = duration, value_name = "TIME")]
    pub stall_timeout: Duration,
}

/// What a server shows to its callers.
#[derive(Args)]
#[command(next_help_heading = "Security")]
pub struct Identity {
    /// Serve TLS with this certificate chain
    #[arg(long, requires = "tls_key", value_parser = path, value_name = "PEM")]
    pub tls_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, requires = "tls_cert", value_parser = path, value_name = "PEM")]
    pub tls_key: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Security")]
pub struct Access {
    /// A file with the token that callers send and servers require
    #[arg(long, value_parser = path, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Do without TLS or a token on an address that other machines can reach
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub insecure: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Security")]
pub struct Client {
    /// Trust only this CA for modelcache's own servers
    #[arg(long, value_parser = path, value_name = "PEM")]
    pub tls_ca: Option<PathBuf>,
    /// The name in the server's certificate, if it is not the address's
    #[arg(long, value_name = "NAME")]
    pub tls_server_name: Option<String>,
    #[command(flatten)]
    pub access: Access,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let full = match text.trim().rsplit_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.trim().into(),
    };
    full.parse().map_err(|_| "write an IP address and a port, like 127.0.0.1:7070")
}

/// A shell leaves the tilde in `--cache-dir=~/x` alone.
fn path(text: &str) -> Result<PathBuf, &'static str> {
    match text.strip_prefix("~/").zip(std::env::home_dir()) {
        _ if text.is_empty() => Err("give a path"),
        Some((rest, home)) => Ok(home.join(rest)),
        None => Ok(text.into()),
    }
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration, &'static str> {
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
    let parsed = text.trim().parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text.trim()));
    parsed
        .ok()
        .filter(|it| !it.is_zero() && *it <= LONGEST)
        .ok_or("write a time between 1ms and a year, like 90s or 10m")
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

pub fn command() -> clap::Command {
    with_variables(Cli::command())
}

pub fn parse() -> Cli {
    Cli::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit())
}
