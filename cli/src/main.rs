//! The one binary: arguments, wiring and output.

mod args;
mod commands;
mod console;
mod logging;
mod meter;
mod wiring;

use std::{process::ExitCode, time::Duration};

use modelcache_controlplane::kubernetes;
use modelcache_manifest::{Error, Reason, Result};
use modelcache_store::{Store, space::Budget};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::args::{Cli, Command, Output};

/// Past this, a stop no longer waits for the disk. The store is safe at any moment.
const STOP_WITHIN: Duration = Duration::from_secs(10);
/// As Rust gives for a panic of the main thread.
const PANIC_STATUS: i32 = 101;

fn main() -> ExitCode {
    let cli = args::parse();
    let output = cli.output;
    let is_server = matches!(
        cli.command,
        Command::Serve(_) | Command::Controlplane(_) | Command::Daemon(_)
    );
    logging::start(cli.log, cli.log_format, is_server);
    let logs_json = cli.log_format == Output::Json;
    exit_on_panic(logs_json);
    raise_open_file_limit();
    let outcome = tokio::runtime::Runtime::new()
        .map_err(cannot_start)
        .and_then(|runtime| {
            let outcome = runtime.block_on(run(cli));
            runtime.shutdown_background();
            outcome
        });
    outcome.unwrap_or_else(|error| {
        if output == Output::Json {
            output.report(&serde_json::json!({ "error": error }), || ());
        }
        if logs_json {
            tracing::error!(reason = %error.reason, "{error}");
        } else {
            console::note(format!("error: {error}"));
        }
        ExitCode::from(if error.reason == Reason::InvalidSpec {
            2
        } else {
            1
        })
    })
}

async fn run(
    Cli {
        command, output, ..
    }: Cli,
) -> Result<ExitCode> {
    match command {
        Command::Pull(args) => commands::pull::run(args, output, stop_on_signal()?).await?,
        Command::Plan(args) => commands::plan::run(args, output).await?,
        Command::Serve(args) => commands::servers::serve(args, output, stop_on_signal()?).await?,
        Command::Controlplane(args) => {
            commands::servers::controlplane(args, stop_on_signal()?).await?
        }
        Command::Daemon(args) => commands::servers::daemon(args, stop_on_signal()?).await?,
        Command::Lookup(args) => return commands::lookup::run(args, output).await,
        Command::Ls(args) => return commands::ls::run(args, output).await,
        Command::Verify(args) => return commands::verify::run(args, output).await,
        Command::Gc(args) => return commands::gc::run(args, output).await,
        Command::Doctor(args) => return commands::doctor::run(args, output).await,
        Command::Why(args) => return commands::why::run(args, output).await,
        Command::Wait(args) => commands::wait::run(args, output).await?,
        Command::Convert(args) => commands::convert::run(args, output)?,
        Command::Prepare(args) => commands::prepare::run(args)?,
        Command::Purge { folder } => Store::open(&folder, Budget::UNLIMITED)?.purge()?,
        Command::Write(args) => commands::write::run(args, stop_on_signal()?).await?,
        Command::Uninstall(args) => kubernetes::uninstall(args.settings()?)
            .await?
            .iter()
            .for_each(console::print),
        Command::AwaitMounts(args) => commands::await_mounts::run(args, stop_on_signal()?).await?,
        Command::ApplyCrds => kubernetes::apply_definitions().await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut args::command(), "modelcache", &mut script);
            console::print(String::from_utf8_lossy(&script));
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The first SIGTERM or SIGINT asks for a clean stop, and a second ends the process.
fn stop_on_signal() -> Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate()).map_err(cannot_start)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(cannot_start)?;
    let stop = CancellationToken::new();
    let asked = stop.clone();
    tokio::spawn(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        asked.cancel();
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {}, () = tokio::time::sleep(STOP_WITHIN) => {} }
        std::process::exit(1);
    });
    Ok(stop)
}

/// Tokio would end only the task that panicked, and leave a process that looks healthy. The store is safe at any moment.
fn exit_on_panic(logs_json: bool) {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if logs_json {
            tracing::error!(reason = %Reason::Internal, "{panic}");
        } else {
            print(panic);
        }
        std::process::exit(PANIC_STATUS);
    }));
}

/// Four models at once can hold a thousand files and sockets open, which is the usual soft limit.
fn raise_open_file_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(10_240)), hard);
    }
}

fn cannot_start(error: std::io::Error) -> Error {
    Error::new(
        Reason::Internal,
        format!("cannot start: {error}; check this process's limits"),
    )
}
