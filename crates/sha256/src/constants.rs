//! The constants of FIPS 180-4, section 4.2.2.

/// The round constants: the first 32 bits of the fractional parts of the cube roots of the first 64
/// primes.
pub const ROUND_CONSTANTS: [u32; 64] = {
    let mut constants = [0; 64];
    let mut found = 0;
    let mut number = 2_u128;
    while found < 64 {
        if is_prime(number) {
            constants[found] = cube_root_fraction(number);
            found += 1;
        }
        number += 1;
    }
    constants
};

/// `number` must be at least 2.
const fn is_prime(number: u128) -> bool {
    let mut divisor = 2;
    while !number.is_multiple_of(divisor) {
        divisor += 1;
    }
    divisor == number
}

/// Returns the first 32 bits of the fractional part of the cube root of `number`.
const fn cube_root_fraction(number: u128) -> u32 {
    // The root is found bit by bit, as a fixed-point number with 32 fractional bits.
    let mut root = 0_u128;
    let mut bit = 1_u128 << 35;
    while bit > 0 {
        if (root | bit).pow(3) <= number << 96 {
            root |= bit;
        }
        bit >>= 1;
    }
    root as u32
}
