//! A TCP relay, through which a test cuts, reads or changes what two processes say to each other.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use super::own_loopback;

#[derive(Clone, Copy, PartialEq)]
pub enum Towards {
    Target,
    Caller,
}

/// Passes connections on to its target, and cuts them while it has none.
#[derive(Clone)]
pub struct Wire {
    pub address: String,
    state: Arc<Mutex<State>>,
}

type Tap = Box<dyn FnMut(Towards, &mut [u8]) + Send>;

#[derive(Default)]
struct State {
    target: Option<String>,
    open: Vec<TcpStream>,
    tap: Option<Tap>,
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
            listener
                .incoming()
                .flatten()
                .for_each(|near| accepting.connect(near))
        });
        wire
    }

    fn connect(&self, near: TcpStream) {
        let mut state = self.state.lock().unwrap();
        let Some(far) = state
            .target
            .as_ref()
            .and_then(|it| TcpStream::connect(it).ok())
        else {
            return;
        };
        for (towards, from, to) in [
            (Towards::Target, &near, &far),
            (Towards::Caller, &far, &near),
        ] {
            let wire = self.clone();
            let from = from.try_clone().unwrap();
            let to = to.try_clone().unwrap();
            std::thread::spawn(move || wire.pass_on(towards, from, to));
        }
        state.open.retain(|stream| stream.peer_addr().is_ok());
        state.open.push(near);
    }

    fn pass_on(&self, towards: Towards, mut from: TcpStream, mut to: TcpStream) {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let is_sent =
                |text: &mut &str| String::from_utf8_lossy(&buffer[..count]).contains(*text);
            if towards == Towards::Target
                && self.state.lock().unwrap().cut_at.take_if(is_sent).is_some()
            {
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

    pub fn lead_to(&self, target: Option<&str>) {
        let mut state = self.state.lock().unwrap();
        state.target = target.map(Into::into);
        state
            .open
            .extract_if(.., |_| target.is_none())
            .for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
    }

    /// The wire loses its target when a caller first sends `text`, which does not arrive.
    pub fn cut_at(&self, text: &'static str) {
        self.state.lock().unwrap().cut_at = Some(text);
    }

    pub fn is_cut(&self) -> bool {
        self.state.lock().unwrap().target.is_none()
    }

    /// Returns a function that gives all that callers have received since.
    pub fn record(&self) -> impl Fn() -> String + use<> {
        let received = Arc::<Mutex<Vec<u8>>>::default();
        let receiving = received.clone();
        self.state.lock().unwrap().tap = Some(Box::new(move |towards, bytes| {
            if towards == Towards::Caller {
                receiving.lock().unwrap().extend(&*bytes);
            }
        }));
        move || String::from_utf8_lossy(&received.lock().unwrap()).into()
    }

    /// From now on, a bit flips in the first `text` of whatever callers receive at once.
    pub fn flip_bits_in(&self, text: &'static str) {
        self.state.lock().unwrap().tap = Some(Box::new(move |_, bytes| {
            if let Some(at) = bytes
                .windows(text.len())
                .position(|it| it == text.as_bytes())
            {
                bytes[at] ^= 1;
            }
        }));
    }

    pub fn mend(&self) {
        self.state.lock().unwrap().tap = None;
    }

    /// From now on, `text` arrives with a slash for its second byte.
    pub fn garble(&self, only: Towards, text: &str) {
        let text = text.as_bytes().to_vec();
        self.state.lock().unwrap().tap = Some(Box::new(move |towards, bytes| {
            while let Some(at) = bytes
                .windows(text.len())
                .position(|it| towards == only && it == text)
            {
                bytes[at + 1] = b'/';
            }
        }));
    }
}
