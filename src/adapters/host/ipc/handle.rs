//! `cuvmm-ipc SOCKET SECRET`. The importer may add a space and a receipt.

use std::fmt;

use crate::error::{Error, Result};

const MARK: &str = "cuvmm-ipc";
/// It has to fit in a request.
const LONGEST_RECEIPT: usize = 512;

pub(super) struct Handle<'a> {
    pub socket: u128,
    pub secret: u128,
    /// The exporter's host gets it if the importer dies with the lease.
    pub receipt: &'a str,
}

impl<'a> Handle<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let mut words = text.splitn(4, ' ');
        let is_marked = words.next() == Some(MARK);
        let [socket, secret] = [(); 2].map(|()| u128::from_str_radix(words.next()?, 16).ok());
        match (socket, secret, words.next().unwrap_or_default()) {
            (Some(socket), Some(secret), receipt)
                if is_marked && receipt.len() <= LONGEST_RECEIPT =>
            {
                Ok(Self { socket, secret, receipt })
            }
            _ => Err(Error::InvalidExport("its handle is not whole, or not cuvmm's".into())),
        }
    }
}

impl fmt::Display for Handle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{MARK} {:032x} {:032x}", self.socket, self.secret)
    }
}
