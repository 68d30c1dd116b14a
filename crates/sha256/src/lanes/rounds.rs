//! The compression function of FIPS 180-4, section 6.2.2, on vectors with one word for each lane.

/// Defines `compress` for the processor features that are given.
///
/// The calling module provides `LANES`, the type `Vector`, and the functions `from_words`,
/// `to_words`, `load_blocks`, `add`, `and`, `xor`, `rotate` and `shift`. It is a macro because a
/// function's processor features cannot be generic.
macro_rules! define_compress {
    ($features:literal) => {
        /// Hashes between one and `LANES` streams that have equally many blocks.
        #[target_feature(enable = $features)]
        pub fn compress(streams: &mut [super::Stream]) {
            let lanes: [_; LANES] = super::fill_lanes(streams);
            let mut state = [from_words([0; LANES]); 8];
            for (word, vector) in state.iter_mut().enumerate() {
                *vector = from_words(lanes.map(|lane| lane.state[word]));
            }

            for index in 0..lanes[0].blocks.len() {
                let mut words = load_blocks(&lanes, index);
                let mut working = state;
                for group in 0..4 {
                    sixteen_rounds(&mut working, &mut words, group);
                }
                for (vector, addend) in state.iter_mut().zip(working) {
                    *vector = add(*vector, addend);
                }
            }

            for (word, vector) in state.into_iter().enumerate() {
                for (stream, value) in streams.iter_mut().zip(to_words(vector)) {
                    stream.state[word] = value;
                }
            }
        }

        /// `words` has the latest sixteen words of the message schedule. The rounds are written
        /// out, so that every index is a constant and the words can stay in registers.
        #[inline]
        #[target_feature(enable = $features)]
        fn sixteen_rounds(working: &mut [Vector; 8], words: &mut [Vector; 16], group: usize) {
            round::<0>(working, words, group);
            round::<1>(working, words, group);
            round::<2>(working, words, group);
            round::<3>(working, words, group);
            round::<4>(working, words, group);
            round::<5>(working, words, group);
            round::<6>(working, words, group);
            round::<7>(working, words, group);
            round::<8>(working, words, group);
            round::<9>(working, words, group);
            round::<10>(working, words, group);
            round::<11>(working, words, group);
            round::<12>(working, words, group);
            round::<13>(working, words, group);
            round::<14>(working, words, group);
            round::<15>(working, words, group);
        }

        /// Runs one round, and replaces its word by the one for sixteen rounds later. The variables
        /// are named as in FIPS 180-4.
        #[inline]
        #[target_feature(enable = $features)]
        fn round<const AT: usize>(
            working: &mut [Vector; 8],
            words: &mut [Vector; 16],
            group: usize,
        ) {
            let constant = from_words([crate::constants::ROUND_CONSTANTS[16 * group + AT]; LANES]);
            let [a, b, c, d, e, f, g, h] = *working;
            let choice = xor(and(xor(f, g), e), g);
            let majority = xor(and(xor(a, b), xor(b, c)), b);
            let sum1 = xor(xor(rotate(e, 6), rotate(e, 11)), rotate(e, 25));
            let sum0 = xor(xor(rotate(a, 2), rotate(a, 13)), rotate(a, 22));
            let t1 = add(add(add(h, add(words[AT], constant)), choice), sum1);
            *working = [add(t1, add(sum0, majority)), a, b, c, add(d, t1), e, f, g];

            if group < 3 {
                let early = words[(AT + 1) % 16];
                let late = words[(AT + 14) % 16];
                let sigma0 = xor(xor(rotate(early, 7), rotate(early, 18)), shift(early, 3));
                let sigma1 = xor(xor(rotate(late, 17), rotate(late, 19)), shift(late, 10));
                words[AT] = add(add(words[AT], words[(AT + 9) % 16]), add(sigma0, sigma1));
            }
        }
    };
}

pub(super) use define_compress;
