//! Flags that several commands have.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{Args, builder::BoolishValueParser};
use modelcache_manifest::{Amount, Rate};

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
    /// The source is one tar or zip: take the files in it
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub unpack: bool,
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
    /// The most that one namespace may have assigned or in use [default: no limit]
    #[arg(long, value_name = "SIZE")]
    pub per_namespace_limit: Option<Amount>,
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
#[command(next_help_heading = "Upkeep")]
pub struct Upkeep {
    /// Make room by removing what is not assigned; a reader keeps a folder with `flock -s`. In Kubernetes it always does
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub evict: bool,
    /// Read each file this often, to find bits that have flipped
    #[arg(long, default_value = "7d", value_parser = duration, value_name = "TIME")]
    pub scrub_every: Duration,
    /// The bytes a second to read for that
    #[arg(long, default_value = "50M", value_name = "RATE")]
    pub scrub_rate: Rate,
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

pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let full = match text.trim().rsplit_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.trim().into(),
    };
    full.parse()
        .map_err(|_| "write an IP address and a port, like 127.0.0.1:7070")
}

/// A shell leaves the tilde in `--cache-dir=~/x` alone.
pub fn path(text: &str) -> Result<PathBuf, &'static str> {
    match text.strip_prefix("~/").zip(std::env::home_dir()) {
        _ if text.is_empty() => Err("give a path"),
        Some((rest, home)) => Ok(home.join(rest)),
        None => Ok(text.into()),
    }
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
    let parsed = text
        .trim()
        .parse()
        .map(Duration::from_secs)
        .or_else(|_| humantime::parse_duration(text.trim()));
    parsed
        .ok()
        .filter(|it| !it.is_zero() && *it <= LONGEST)
        .ok_or("write a time between 1ms and a year, like 90s or 10m")
}
