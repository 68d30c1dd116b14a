//! The `modelcache` binary. It runs the servers, the command-line tools, the kubectl plugin, and
//! the hidden commands of Jobs, chart hooks and init containers.
//!
//! # Design
//!
//! This crate owns the command line, the process's set-up and everything that is printed. The cache
//! and the servers are in the other crates, which it builds from the arguments.
//!
//! | Subject | Modules |
//! |---|---|
//! | Flags, their variables and `--help` | `args/` |
//! | Building stores, listeners and clients from flags | `wiring` |
//! | Running each command | `commands/` |
//! | Sending files to a fleet or a cluster | `upload/` |
//! | Filling and saving a pod's compile cache | `kernels/` |
//! | Reports on stdout; logs and progress on stderr | `console`, `logging`, `meter` |
//!
//! # Signals and exit statuses
//!
//! The commands that download, serve or wait for mounts stop cleanly on SIGTERM or SIGINT. A second
//! signal, or a stop that takes 10 seconds, ends the process with status 1. The other commands do
//! not handle signals. The store stays consistent whenever the process ends.
//!
//! The exit status is 0 for success, 1 for a failure or a miss, 2 for wrong usage, and 101 for a
//! panic in any thread or task.

mod args;
mod commands;
mod console;
mod kernels;
mod logging;
mod meter;
mod policies;
mod upload;
mod wiring;

use std::{process::ExitCode, time::Duration};

use modelcache_controlplane::kubernetes;
use modelcache_manifest::{Error, Reason, Result};
use modelcache_store::{Store, space::Budget};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::args::{Cli, Command, Output};

/// How long a clean stop may wait for the disk. Exiting sooner than the disk finishes is safe,
/// since the store is consistent at every moment.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const WRONG_USAGE_STATUS: u8 = 2;
/// The exit status that Rust itself gives for a panic in the main thread.
const PANIC_STATUS: i32 = 101;

/// A GPU host has hundreds of cores. This many threads receive more than its network delivers.
const MAX_RUNTIME_THREADS: usize = 32;

fn main() -> ExitCode {
    let Cli {
        command,
        output,
        log,
        log_format,
    } = args::parse();
    let is_server = matches!(
        command,
        Command::Serve(_) | Command::Controlplane(_) | Command::Daemon(_)
    );
    logging::start(log, log_format, is_server);
    exit_on_panic(log_format);
    raise_open_file_limit();

    match run_on_new_runtime(command, output) {
        Ok(code) => code,
        Err(error) => {
            report_error(&error, output, log_format);
            if error.reason == Reason::InvalidSpec {
                ExitCode::from(WRONG_USAGE_STATUS)
            } else {
                ExitCode::FAILURE
            }
        }
    }
}

fn run_on_new_runtime(command: Command, output: Output) -> Result<ExitCode> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.min(MAX_RUNTIME_THREADS))
        .enable_all()
        .build()
        .map_err(cannot_start)?;
    let outcome = runtime.block_on(run(command, output));
    // Dropping the runtime would wait for every blocking task.
    runtime.shutdown_background();
    outcome
}

async fn run(command: Command, output: Output) -> Result<ExitCode> {
    match command {
        Command::Pull(args) => commands::pull::run(args, output, stop_on_signal()?).await?,
        Command::Push(args) => commands::push::run(args, output).await?,
        Command::ReadVolume(args) => commands::push::read_volume(args, output).await?,
        Command::Export(args) => commands::export::run(args, output, stop_on_signal()?).await?,
        Command::Import(args) => commands::import::run(args, output).await?,
        Command::Plan(args) => commands::plan::run(args, output).await?,
        Command::Serve(args) => commands::serve::run(args, output, stop_on_signal()?).await?,
        Command::Controlplane(args) => commands::controlplane::run(args, stop_on_signal()?).await?,
        Command::Daemon(args) => commands::daemon::run(args, stop_on_signal()?).await?,
        Command::Lookup(args) => return commands::lookup::run(args, output).await,
        Command::Ls(args) => return commands::ls::run(args, output).await,
        Command::Verify(args) => return commands::verify::run(args, output).await,
        Command::Gc(args) => return commands::gc::run(args, output).await,
        Command::Doctor(args) => return commands::doctor::run(args, output).await,
        Command::AcceptState(args) => return commands::accept_state::run(args, output).await,
        Command::Why(args) => return commands::why::run(args, output).await,
        Command::Inventory(args) => commands::inventory::run(args, output).await?,
        Command::Wait(args) => commands::wait::run(args, output).await?,
        Command::Convert(args) => commands::convert::run(args, output)?,
        Command::Prepare(args) => commands::prepare::run(args, stop_on_signal()?).await?,
        Command::Adopt(args) => commands::adopt::run(args)?,
        Command::AwaitDaemons(args) => kubernetes::await_daemons(args.settings()?).await?,
        Command::Purge { folder } => Store::open(&folder, Budget::UNLIMITED)?.purge()?,
        Command::Write(args) => commands::write::run(args, stop_on_signal()?).await?,
        Command::Uninstall(args) => {
            for line in kubernetes::uninstall(args.settings()?).await? {
                console::print(line);
            }
        }
        Command::AwaitMounts(args) => commands::await_mounts::run(args, stop_on_signal()?).await?,
        Command::InstallTools { folder } => kernels::install::run(&folder)?,
        Command::RestoreKernels(args) => kernels::restore::run(args).await,
        Command::SaveKernels(args) => kernels::save::run(args).await?,
        Command::ApplyCrds => kubernetes::apply_definitions().await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut args::command(), "modelcache", &mut script);
            console::print(String::from_utf8_lossy(&script));
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes a command's error to stderr. With `--output json`, it goes to stdout too.
fn report_error(error: &Error, output: Output, log_format: Output) {
    if output == Output::Json {
        console::print_json(&serde_json::json!({ "error": error }));
    }
    match log_format {
        Output::Json => tracing::error!(reason = %error.reason, "{error}"),
        Output::Text => console::note(format!("error: {error}")),
    }
}

/// Returns a token that the first SIGTERM or SIGINT cancels. The process exits on a second signal,
/// or [`STOP_TIMEOUT`] after the first.
fn stop_on_signal() -> Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate()).map_err(cannot_start)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(cannot_start)?;
    let stop = CancellationToken::new();

    let stop_in_task = stop.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        stop_in_task.cancel();

        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            () = tokio::time::sleep(STOP_TIMEOUT) => {}
        }
        std::process::exit(1);
    });
    Ok(stop)
}

/// Makes any panic end the process. Tokio would end only the task that panicked, and leave a
/// process that looks healthy. Exiting is safe, since the store is consistent at every moment.
fn exit_on_panic(log_format: Output) {
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        match log_format {
            Output::Json => tracing::error!(reason = %Reason::Internal, "{panic}"),
            Output::Text => default_hook(panic),
        }
        std::process::exit(PANIC_STATUS);
    }));
}

/// Raises the soft limit on open files, as far as the hard limit allows. The usual soft limit is
/// about a thousand, and a control plane has a socket for each node.
fn raise_open_file_limit() {
    let Ok((soft_limit, hard_limit)) = getrlimit(Resource::RLIMIT_NOFILE) else {
        return;
    };
    let wanted = hard_limit.min(65_536);
    let _ = setrlimit(Resource::RLIMIT_NOFILE, soft_limit.max(wanted), hard_limit);
}

fn cannot_start(error: std::io::Error) -> Error {
    Error::new(
        Reason::Internal,
        format!("cannot start: {error}; check this process's limits"),
    )
}
