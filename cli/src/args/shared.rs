//! Defines the flags that several commands share, and the parsers of their values.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{Args, builder::BoolishValueParser, value_parser};
use modelcache_manifest::{Amount, Rate};

/// Which files of a source make up the model, and how they are checked and unpacked.
#[derive(Args)]
#[command(next_help_heading = "Files")]
pub struct FilterArgs {
    /// Download only the files that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<String>,
    /// Leave out the files that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
    /// The SHA-256 that the file must have; exactly one file must be selected
    #[arg(long, value_name = "HEX")]
    pub sha256: Option<String>,
    /// Unpack the source, which must be one tar or zip archive
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub unpack: bool,
}

/// The cache folder, its space limits, and the settings of downloads into it.
#[derive(Args)]
#[command(next_help_heading = "Cache")]
pub struct CacheArgs {
    /// The cache folder [default: ~/.cache/modelcache]
    #[arg(long, value_parser = parse_path, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// The maximum size of the cache, such as 500Gi or 80% [default: no limit]
    #[arg(long, value_name = "SIZE")]
    pub limit: Option<Amount>,
    /// The space to keep free on the disk; a download that would leave less does not start
    #[arg(long, default_value = "1%", value_name = "SIZE")]
    pub keep_free: Amount,
    /// The maximum size of the models that one namespace has assigned or in use
    /// [default: no limit]
    #[arg(long, value_name = "SIZE")]
    pub per_namespace_limit: Option<Amount>,
    /// Fail a download after this long without progress
    #[arg(long, default_value = "60s", value_parser = parse_duration, value_name = "TIME")]
    pub retry_for: Duration,
    /// The maximum rate of downloads from origins in bytes a second, such as 200M
    /// [default: no limit]
    #[arg(long, value_name = "RATE")]
    pub origin_bandwidth: Option<Rate>,
    /// The maximum number of ranges in flight from origins, up to 1024
    /// [default: one for each 2 MiB of --transfer-memory]
    #[arg(long, value_parser = value_parser!(u16).range(1..=1024), value_name = "COUNT")]
    pub origin_connections: Option<u16>,
    /// The maximum size of one request to an origin
    #[arg(long, default_value = "32Mi", value_parser = size_from::<2>, value_name = "SIZE")]
    pub range_size: u64,
    /// The maximum that one model has requested from its origin and not yet hashed
    /// [default: half of the memory]
    #[arg(long, value_parser = size_from::<2>, value_name = "SIZE")]
    pub read_ahead: Option<u64>,
    /// The memory for downloads [default: 192Mi; for a server, 64Mi for each core, but at most a
    /// quarter of the memory]
    #[arg(long, value_parser = size_from::<32>, value_name = "SIZE")]
    pub transfer_memory: Option<u64>,
    #[command(flatten)]
    pub origins: OriginArgs,
}

/// A daemon's eviction and scrubbing.
#[derive(Args)]
#[command(next_help_heading = "Upkeep")]
pub struct UpkeepArgs {
    /// Free space by removing models that are not assigned, unless a reader has locked their folder
    /// with `flock -s`; eviction is always on in Kubernetes
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub evict: bool,
    /// Reread each stored file this often, to find damage on the disk
    #[arg(long, default_value = "7d", value_parser = parse_duration, value_name = "TIME")]
    pub scrub_every: Duration,
    /// The rate at which stored files are reread, in bytes a second
    #[arg(long, default_value = "50M", value_name = "RATE")]
    pub scrub_rate: Rate,
    /// How long the files of a collection's replaced or deleted member stay readable
    #[arg(long, default_value = "10m", value_parser = parse_duration, value_name = "TIME")]
    pub keep_replaced_members: Duration,
}

#[derive(Args)]
#[command(next_help_heading = "Hub endpoint")]
pub struct HubArgs {
    /// Answer Hugging Face clients on this address, as their HF_ENDPOINT
    #[arg(long, value_parser = parse_address, value_name = "ADDR")]
    pub hub_listen: Option<SocketAddr>,
    /// How much of the cache the files that they download may take, such as 500Gi or 20%
    #[arg(long, default_value = "20%", value_name = "SIZE")]
    pub hub_limit: Amount,
    /// How long a branch's commit, and a token's access, are trusted before the Hub is asked again
    #[arg(long, default_value = "1m", value_parser = parse_duration, value_name = "TIME")]
    pub hub_refresh_after: Duration,
    /// How long a token's access is trusted while the Hub is down or throttling
    #[arg(long, default_value = "1h", value_parser = parse_duration, value_name = "TIME")]
    pub hub_token_grace: Duration,
}

#[derive(Args)]
#[command(next_help_heading = "Peers")]
pub struct PeerArgs {
    /// The address at which other daemons reach this one [default: the listening address, or the
    /// host name when listening on 0.0.0.0]
    #[arg(long, value_name = "HOST[:PORT]")]
    pub advertise: Option<String>,
    /// This node's zone; a node prefers to download from peers in its own zone
    #[arg(long, default_value = "", hide_default_value = true)]
    pub zone: String,
    /// The maximum rate of transfers from and to peers, in bytes a second for each direction
    /// [default: no limit]
    #[arg(long, value_name = "RATE")]
    pub peer_bandwidth: Option<Rate>,
}

#[derive(Args)]
#[command(next_help_heading = "Origins")]
pub struct OriginArgs {
    /// Connect only to these hosts, such as huggingface.co,*.hf.co,minio:9000 [default: any]
    #[arg(long, value_delimiter = ',', value_name = "HOSTS")]
    pub allowed_origins: Vec<modelcache_origin::HostPattern>,
    /// Refuse to connect to loopback and link-local addresses; this is always on in Kubernetes
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub deny_local_origins: bool,
    /// Replace a connection that delivers less than 32 KiB in this time
    #[arg(long, default_value = "20s", value_parser = parse_duration, value_name = "TIME")]
    pub stall_timeout: Duration,
}

/// The certificate that a server presents to its clients.
#[derive(Args)]
#[command(next_help_heading = "Security")]
pub struct ServerTlsArgs {
    /// Serve TLS with this certificate chain
    #[arg(long, requires = "tls_key", value_parser = parse_path, value_name = "PEM")]
    pub tls_cert: Option<PathBuf>,
    /// The private key of the server's certificate
    #[arg(long, requires = "tls_cert", value_parser = parse_path, value_name = "PEM")]
    pub tls_key: Option<PathBuf>,
}

/// The flags about access that both clients and servers have.
#[derive(Args)]
#[command(next_help_heading = "Security")]
pub struct AccessArgs {
    /// A file with the token that callers send and servers require
    #[arg(long, value_parser = parse_path, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Allow connections without TLS or a token on an address that other machines can reach
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub insecure: bool,
}

/// How a client connects to a daemon or a control plane.
#[derive(Args)]
#[command(next_help_heading = "Security")]
pub struct ClientArgs {
    /// Trust only this CA for modelcache's own servers
    #[arg(long, value_parser = parse_path, value_name = "PEM")]
    pub tls_ca: Option<PathBuf>,
    /// The name in the server's certificate, if it differs from the host in the server's address
    #[arg(long, value_name = "NAME")]
    pub tls_server_name: Option<String>,
    #[command(flatten)]
    pub access: AccessArgs,
}

/// Parses an address to listen on. A missing host means all interfaces.
pub fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    let address = match text.rsplit_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.to_owned(),
    };
    address
        .parse()
        .map_err(|_| "write an IP address and a port, like 127.0.0.1:7070")
}

/// Parses a path. It expands a leading `~/`, since a shell does not do so in `--cache-dir=~/x`.
pub fn parse_path(text: &str) -> Result<PathBuf, &'static str> {
    if text.is_empty() {
        return Err("give a path");
    }
    if let Some(relative) = text.strip_prefix("~/")
        && let Some(home) = std::env::home_dir()
    {
        return Ok(home.join(relative));
    }
    Ok(PathBuf::from(text))
}

/// Parses a duration such as `10m`. A number without a unit is in seconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    const MAX: Duration = Duration::from_secs(365 * 24 * 3600);

    let text = text.trim();
    let parsed = match text.parse::<u64>() {
        Ok(seconds) => Ok(Duration::from_secs(seconds)),
        Err(_) => humantime::parse_duration(text),
    };
    match parsed {
        Ok(duration) if !duration.is_zero() && duration <= MAX => Ok(duration),
        _ => Err("write a time between 1ms and a year, like 90s or 10m"),
    }
}

/// Parses a size between this many MiB and 1 TiB.
fn size_from<const MIB: u64>(text: &str) -> Result<u64, String> {
    match text.parse() {
        Ok(Amount::Bytes(bytes)) if (MIB << 20..=1 << 40).contains(&bytes) => Ok(bytes),
        _ => Err(format!("give a size from {MIB}Mi to 1Ti, like 512Mi")),
    }
}
