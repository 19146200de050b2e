//! The one place that calls the `tokenizers` library, which a build may leave out.

pub use library::Tokenizer;

pub struct Encoding {
    pub ids: Vec<u32>,
    /// Empty if all are zero.
    pub segments: Vec<u8>,
}

#[cfg(feature = "text")]
mod library {
    use tokenizers::{EncodeOptions, Input, Inputs, TruncationParams};

    use super::Encoding;

    pub struct Tokenizer(tokenizers::Tokenizer);

    impl Tokenizer {
        pub fn parse(json: &str) -> Result<Self, String> {
            tokenizers::from_str(json).map(Self).map_err(|why| format!("it is not a tokenizer.json ({why})"))
        }

        pub fn vocabulary(&self) -> usize {
            self.0.get_vocab_size(true)
        }

        pub fn padding(&self) -> u32 {
            let named = || ["[PAD]", "<pad>"].into_iter().find_map(|name| self.0.token_to_id(name));
            self.0.get_padding().map(|padding| padding.pad_id).or_else(named).unwrap_or(0)
        }

        pub fn max_length(&self) -> Option<usize> {
            self.0.get_truncation().map(|stated| stated.max_length)
        }

        /// With a `limit`, the text is cut as the file says.
        pub fn encode(
            &self,
            first: &str,
            second: Option<&str>,
            limit: Option<usize>,
        ) -> Result<Encoding, String> {
            let options = EncodeOptions::default().without_padding();
            let options = match limit {
                None => options.without_truncation(),
                Some(limit) => {
                    let mut stated = self.0.get_truncation().cloned().unwrap_or(TruncationParams::new(limit));
                    (stated.max_length, stated.stride) = (limit, 0);
                    options.with_truncation(stated)
                }
            };
            let input = match second {
                None => Input::Single(first.into()),
                Some(second) => Input::Pair(first.into(), second.into()),
            };
            let encoded = self.0.encode(Inputs::Single(input), &options).wait();
            let encoded = encoded.map_err(|why| why.to_string())?.pop().ok_or("it gives no tokens")?;
            Ok(Encoding {
                ids: encoded.ids().into(),
                segments: encoded.type_ids().unwrap_or_default().into(),
            })
        }
    }
}

#[cfg(not(feature = "text"))]
mod library {
    pub enum Tokenizer {}

    impl Tokenizer {
        pub fn parse(_: &str) -> Result<Self, String> {
            Err(crate::left_out("text"))
        }

        pub fn vocabulary(&self) -> usize {
            match *self {}
        }

        pub fn padding(&self) -> u32 {
            match *self {}
        }

        pub fn max_length(&self) -> Option<usize> {
            match *self {}
        }

        pub fn encode(&self, _: &str, _: Option<&str>, _: Option<usize>) -> Result<super::Encoding, String> {
            match *self {}
        }
    }
}
