// Carries Precompiled.h.
