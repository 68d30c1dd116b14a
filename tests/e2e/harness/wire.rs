//! A TCP relay, through which a test cuts, reads or changes the traffic between two processes.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use super::own_loopback;

/// The direction in which bytes travel.
#[derive(Clone, Copy, PartialEq)]
pub enum Towards {
    Target,
    Caller,
}

/// Relays connections to its target, and closes them while it has no target.
#[derive(Clone)]
pub struct Wire {
    pub address: String,
    state: Arc<Mutex<State>>,
}

/// Sees, and may change, each block of bytes before it is relayed.
type Tap = Box<dyn FnMut(Towards, &mut [u8]) + Send>;

#[derive(Default)]
struct State {
    target: Option<String>,
    /// The caller's side of each open connection.
    open: Vec<TcpStream>,
    tap: Option<Tap>,
    /// The text that cuts the wire when a caller sends it.
    cut_at: Option<&'static str>,
}

impl Wire {
    pub fn new() -> Self {
        Self::on(TcpListener::bind((own_loopback(), 0)).unwrap())
    }

    pub fn to(target: &str) -> Self {
        let wire = Self::new();
        wire.lead_to(Some(target));
        wire
    }

    pub fn on(listener: TcpListener) -> Self {
        let wire = Self {
            address: listener.local_addr().unwrap().to_string(),
            state: Arc::default(),
        };
        let accepting = wire.clone();
        std::thread::spawn(move || {
            for caller in listener.incoming().flatten() {
                accepting.connect(caller);
            }
        });
        wire
    }

    /// Connects a caller to the target, with a thread for each direction.
    fn connect(&self, caller: TcpStream) {
        let mut state = self.state.lock().unwrap();
        let Some(address) = &state.target else {
            return;
        };
        let Ok(target) = TcpStream::connect(address) else {
            return;
        };

        self.spawn_relay(Towards::Target, &caller, &target);
        self.spawn_relay(Towards::Caller, &target, &caller);
        state.open.retain(|stream| stream.peer_addr().is_ok());
        state.open.push(caller);
    }

    fn spawn_relay(&self, towards: Towards, from: &TcpStream, to: &TcpStream) {
        let wire = self.clone();
        let from = from.try_clone().unwrap();
        let to = to.try_clone().unwrap();
        std::thread::spawn(move || wire.relay(towards, from, to));
    }

    fn relay(&self, towards: Towards, mut from: TcpStream, mut to: TcpStream) {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if towards == Towards::Target && self.take_cut(&buffer[..count]) {
                self.lead_to(None);
                break;
            }
            if let Some(tap) = &mut self.state.lock().unwrap().tap {
                tap(towards, &mut buffer[..count]);
            }
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }

    /// Whether `bytes` have the text that cuts the wire. The text is then cleared, so it cuts only
    /// once.
    fn take_cut(&self, bytes: &[u8]) -> bool {
        let mut state = self.state.lock().unwrap();
        let is_sent = |text: &mut &str| String::from_utf8_lossy(bytes).contains(*text);
        state.cut_at.take_if(is_sent).is_some()
    }

    /// Sets the target of new connections. `None` also closes those that are open.
    pub fn lead_to(&self, target: Option<&str>) {
        let mut state = self.state.lock().unwrap();
        state.target = target.map(Into::into);
        if target.is_none() {
            for stream in state.open.drain(..) {
                let _ = stream.shutdown(Shutdown::Both);
            }
        }
    }

    /// Removes the target when a caller first sends `text`. The target does not receive that text.
    pub fn cut_at(&self, text: &'static str) {
        self.state.lock().unwrap().cut_at = Some(text);
    }

    pub fn is_cut(&self) -> bool {
        self.state.lock().unwrap().target.is_none()
    }

    /// Starts recording, and returns a function that gives all that callers have received since.
    pub fn record(&self) -> impl Fn() -> String + use<> {
        self.record_towards(Towards::Caller)
    }

    pub fn record_towards(&self, only: Towards) -> impl Fn() -> String + use<> {
        let received = Arc::<Mutex<Vec<u8>>>::default();
        let receiving = received.clone();
        self.state.lock().unwrap().tap = Some(Box::new(move |towards, bytes| {
            if towards == only {
                receiving.lock().unwrap().extend(&*bytes);
            }
        }));
        move || String::from_utf8_lossy(&received.lock().unwrap()).into()
    }

    /// From now on, flips a bit in the first `text` of each block that is relayed, in either
    /// direction.
    pub fn flip_bits_in(&self, text: &'static str) {
        self.state.lock().unwrap().tap = Some(Box::new(move |_, bytes| {
            if let Some(at) = bytes
                .windows(text.len())
                .position(|window| window == text.as_bytes())
            {
                bytes[at] ^= 1;
            }
        }));
    }

    /// Stops changing or recording the traffic.
    pub fn clear_faults(&self) {
        self.state.lock().unwrap().tap = None;
    }

    /// From now on, replaces the second byte of each `text` with a slash, in this direction only.
    pub fn garble(&self, only: Towards, text: &str) {
        let text = text.as_bytes().to_vec();
        self.state.lock().unwrap().tap = Some(Box::new(move |towards, bytes| {
            if towards != only {
                return;
            }
            while let Some(at) = bytes.windows(text.len()).position(|window| window == text) {
                bytes[at + 1] = b'/';
            }
        }));
    }
}
